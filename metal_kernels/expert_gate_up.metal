// The gate and up products of each token's experts, and their SwiGLU. A simdgroup serves COLUMNS outputs of
// one expert of one token. With HAS_SHARED, the shared expert is the last of a token's slots.
//
//   x                 T     [tokens, hidden]
//   experts           uint  [pairs], and places [tokens, top_k] gives each pair's entry
//   codes             uint  [all experts, gates then ups, hidden * BITS / 32]
//   scales, biases    T     [all experts, gates then ups, hidden >> group_shift], or bytes of scales for FP4
//   shared_...              the same for one expert
//   offsets           T     [all experts, gates then ups], added to the products if HAS_BIAS
//   activated         T     [tokens, slots, width]

#include "activation.h"
#include "quantized.h"

static constant constexpr int COLUMNS = 4;

// ---- kernel body ----

constexpr int CHUNK = CHUNK_WORDS * 32 / BITS;

const int lane = int(thread_index_in_simdgroup);
const int first_column = int(thread_position_in_grid.x) / LANES * COLUMNS;
const int slot = int(thread_position_in_grid.y);
const int token = int(thread_position_in_grid.z);
const int hidden = x_shape[1];
const int width = codes_shape[1] / 2;
const bool is_shared = HAS_SHARED && slot == top_k;
const ulong first_row = is_shared ? 0ul : ulong(experts[places[token * top_k + slot]]) * ulong(2 * width);
const auto own_codes = is_shared ? shared_codes : codes;
const auto own_scales = is_shared ? shared_scales : scales;
const auto own_biases = is_shared ? shared_biases : biases;

float gates[COLUMNS] = {};
float ups[COLUMNS] = {};
for (int input = lane * CHUNK; input < hidden; input += LANES * CHUNK) {
  float inputs[CHUNK];
  const float sum = load_inputs<CHUNK>(x + token * hidden + input, inputs);
  for (int column = 0; column < COLUMNS; column++) {
    const ulong gate_at = (first_row + ulong(first_column + column)) * ulong(hidden) + ulong(input);
    const ulong up_at = gate_at + ulong(width) * ulong(hidden);
    gates[column] += chunk_product<BITS, MODE>(own_codes, own_scales, own_biases, gate_at, group_shift, inputs, sum);
    ups[column] += chunk_product<BITS, MODE>(own_codes, own_scales, own_biases, up_at, group_shift, inputs, sum);
  }
}

for (int column = 0; column < COLUMNS; column++) {
  float gate = simd_sum(gates[column]);
  float up = simd_sum(ups[column]);
  if (lane == 0) {
    if (HAS_BIAS) {
      gate += static_cast<float>(offsets[first_row + ulong(first_column + column)]);
      up += static_cast<float>(offsets[first_row + ulong(width + first_column + column)]);
    }
    const int pair = token * (top_k + int(HAS_SHARED)) + slot;
    activated[pair * width + first_column + column] = static_cast<T>(activate(gate, up, rule));
  }
}
