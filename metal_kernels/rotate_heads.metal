// All that happens to a token's heads before attention: the norms of queries and keys if NORMED, and of values
// if NORMS_VALUES, RoPE, and the packing of keys and values for an int8 pool. A row may have only queries.
//
// Up to 32 neighbouring lanes serve one head. Each holds a quad of its first half and the quad of its second
// half that RoPE pairs it with, or two of each in a head of 512.
//
//   qkv        T      [rows, query heads then K heads then V heads, HEAD_SIZE]
//   rotations  float  [rows, cosines then sines, HEAD_SIZE / 2]
//   queries    T      [rows, query heads, HEAD_SIZE]
//   entries    T      [rows, K heads then V heads, HEAD_SIZE], or for an int8 pool
//              uint   [rows, K heads then V heads, HEAD_SIZE / 4 words of codes and then the scale]

#include "quads.h"

template <int HEAD_LANES>
METAL_FUNC float head_sum(float x) {
  for (int mask = 1; mask < HEAD_LANES; mask *= 2) {
    x += simd_shuffle_xor(x, ushort(mask));
  }
  return x;
}

template <int HEAD_LANES>
METAL_FUNC float head_max(float x) {
  for (int mask = 1; mask < HEAD_LANES; mask *= 2) {
    x = max(x, simd_shuffle_xor(x, ushort(mask)));
  }
  return x;
}

// ---- kernel body ----

constexpr int HEAD_QUADS = HEAD_SIZE / QUAD;
constexpr int HALF_QUADS = HEAD_QUADS / 2;
constexpr int HEAD_LANES = HALF_QUADS < 32 ? HALF_QUADS : 32;
constexpr int PAIRS = HALF_QUADS / HEAD_LANES;
constexpr int ENTRY_SIZE = IS_INT8 ? HEAD_QUADS + 1 : HEAD_SIZE;

const ulong row = ulong(thread_position_in_grid.y);
const int heads = qkv_shape[1] / HEAD_SIZE;
const int kv_heads = (heads - query_heads) / 2;
const int first_quad = int(thread_position_in_grid.x) % HEAD_LANES * PAIRS;
// Lanes past the last head still take part in the shuffles.
const int wanted_head = int(thread_position_in_grid.x) / HEAD_LANES;
const int head = min(wanted_head, heads - 1);
const bool is_query = head < query_heads;
const bool is_value = head >= query_heads + kv_heads;

const ulong source = (row * ulong(heads) + ulong(head)) * ulong(HEAD_SIZE);
float4 low[PAIRS];
float4 high[PAIRS];
float squares = 0.0f;
for (int i = 0; i < PAIRS; i++) {
  low[i] = read_quad(qkv + source, first_quad + i);
  high[i] = read_quad(qkv + source, first_quad + i + HALF_QUADS);
  squares += sum_of_squares(low[i]) + sum_of_squares(high[i]);
}
const float gain = NORMED ? 1.0f / metal::precise::sqrt(head_sum<HEAD_LANES>(squares) / float(HEAD_SIZE) + eps) : 1.0f;

float largest = 0.0f;
for (int i = 0; i < PAIRS; i++) {
  if (NORMED && !is_value) {
    low[i] *= gain * read_quad(is_query ? query_norm : key_norm, first_quad + i);
    high[i] *= gain * read_quad(is_query ? query_norm : key_norm, first_quad + i + HALF_QUADS);
  } else if (NORMS_VALUES) {
    low[i] *= gain;
    high[i] *= gain;
  }
  if (!is_value) {
    turn(low[i], high[i], rotations + row * ulong(HEAD_SIZE), first_quad + i, HALF_QUADS);
  }
  largest = max(largest, max(largest_of(low[i]), largest_of(high[i])));
}
const float scale = IS_INT8 ? head_max<HEAD_LANES>(largest) / LARGEST_CODE : 0.0f;

if (wanted_head < query_heads) {
  const ulong target = (row * ulong(query_heads) + ulong(head)) * ulong(HEAD_SIZE);
  for (int i = 0; i < PAIRS; i++) {
    write_quad(queries + target, first_quad + i, low[i], scale);
    write_quad(queries + target, first_quad + i + HALF_QUADS, high[i], scale);
  }
} else if (wanted_head < heads) {
  const ulong target = (row * ulong(2 * kv_heads) + ulong(head - query_heads)) * ulong(ENTRY_SIZE);
  for (int i = 0; i < PAIRS; i++) {
    write_quad(entries + target, first_quad + i, low[i], scale);
    write_quad(entries + target, first_quad + i + HALF_QUADS, high[i], scale);
  }
  if (first_quad == 0) {
    write_scale(entries + target, HEAD_QUADS, scale);
  }
}
