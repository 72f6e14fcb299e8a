// All that happens before attention over latents: RoPE, the latent's norm, the joining of each head's two parts,
// and the packing for an int8 pool. A simdgroup serves one query head of a row, and one more serves its latent.
//
//   plain      T      [rows, query heads, LATENT_SIZE]
//   rotary     T      [rows, query heads, ROTARY_SIZE]
//   kv         T      [rows, LATENT_SIZE + ROTARY_SIZE]
//   rotations  float  [rows, cosines then sines, ROTARY_SIZE / 2]
//   queries    T      [rows, query heads, LATENT_SIZE + ROTARY_SIZE]
//   entries    T      [rows, LATENT_SIZE + ROTARY_SIZE], or for an int8 pool
//              uint   [rows, the latent's words of codes and its scale, then the key's]

#include "quads.h"

static constant constexpr int LANES = 32;

// ---- kernel body ----

constexpr int LATENT_QUADS = LATENT_SIZE / QUAD;
constexpr int HALF_QUADS = ROTARY_SIZE / QUAD / 2;
constexpr int HEAD_SIZE = LATENT_SIZE + ROTARY_SIZE;
constexpr int KEY_START = IS_INT8 ? LATENT_QUADS + 1 : LATENT_SIZE;
constexpr int ENTRY_SIZE = IS_INT8 ? HEAD_SIZE / QUAD + 2 : HEAD_SIZE;

const int lane = int(thread_index_in_simdgroup);
const int head = int(threadgroup_position_in_grid.y);
const ulong row = ulong(threadgroup_position_in_grid.z);
const int query_heads = rotary_shape[1] / ROTARY_SIZE;
const bool is_query = head < query_heads;
const ulong own = row * ulong(query_heads) + ulong(head);
const auto latent = kv + row * ulong(HEAD_SIZE);

float4 low = float4(0.0f);
float4 high = float4(0.0f);
if (lane < HALF_QUADS) {
  const auto source = is_query ? rotary + own * ulong(ROTARY_SIZE) : latent + LATENT_SIZE;
  low = read_quad(source, lane);
  high = read_quad(source, lane + HALF_QUADS);
  turn(low, high, rotations + row * ulong(ROTARY_SIZE), lane, HALF_QUADS);
}

if (is_query) {
  const auto target = queries + own * ulong(HEAD_SIZE);
  for (int quad = lane; quad < LATENT_QUADS; quad += LANES) {
    write_quad(target, quad, read_quad(plain + own * ulong(LATENT_SIZE), quad), 0.0f);
  }
  if (lane < HALF_QUADS) {
    write_quad(target + LATENT_SIZE, lane, low, 0.0f);
    write_quad(target + LATENT_SIZE, lane + HALF_QUADS, high, 0.0f);
  }
} else {
  float squares = 0.0f;
  float largest = 0.0f;
  for (int quad = lane; quad < LATENT_QUADS; quad += LANES) {
    squares += sum_of_squares(read_quad(latent, quad));
    largest = max(largest, largest_of(read_quad(latent, quad) * read_quad(norm, quad)));
  }
  const float gain = 1.0f / metal::precise::sqrt(simd_sum(squares) / float(LATENT_SIZE) + eps);
  const float latent_scale = simd_max(largest) * gain / LARGEST_CODE;
  const float key_scale = simd_max(max(largest_of(low), largest_of(high))) / LARGEST_CODE;
  const auto target = entries + row * ulong(ENTRY_SIZE);
  for (int quad = lane; quad < LATENT_QUADS; quad += LANES) {
    write_quad(target, quad, gain * read_quad(latent, quad) * read_quad(norm, quad), latent_scale);
  }
  if (lane < HALF_QUADS) {
    write_quad(target + KEY_START, lane, low, key_scale);
    write_quad(target + KEY_START, lane + HALF_QUADS, high, key_scale);
  }
  if (lane == 0) {
    write_scale(target, LATENT_QUADS, latent_scale);
    write_scale(target + KEY_START, 2 * HALF_QUADS, key_scale);
  }
}
