// The down products of each token's experts, summed by their weights, with the residual if ADDS_RESIDUAL.
// A simdgroup serves COLUMNS outputs of one token. Its lanes share out the chunks of all the token's experts,
// so a narrow expert leaves none idle.
//
//   activated         T     [tokens, slots, width], where the last slot is the shared expert if HAS_SHARED
//   experts           uint  [pairs], and places [tokens, top_k] gives each pair's entry
//   weights           T     [tokens, top_k]
//   codes             uint  [all experts, hidden, width * BITS / 32]
//   scales, biases    T     [all experts, hidden, width >> group_shift], or bytes of scales for FP4
//   shared_...              the same for one expert, weighted by the sigmoid of shared_gates [tokens, 1] if IS_GATED
//   offsets           T     [all experts, hidden], added to the products if HAS_BIAS
//   residual, out     T     [tokens, hidden]

#include "quantized.h"
#include "sigmoid.h"

static constant constexpr int COLUMNS = 2;

// ---- kernel body ----

constexpr int CHUNK = CHUNK_WORDS * 32 / BITS;

const int lane = int(thread_index_in_simdgroup);
const int first_column = int(thread_position_in_grid.x) / LANES * COLUMNS;
const int token = int(thread_position_in_grid.y);
const int top_k = weights_shape[1];
const int width = activated_shape[2];
const int token_inputs = activated_shape[1] * width;
const int hidden = codes_shape[1];

float totals[COLUMNS] = {};
for (int at = lane * CHUNK; at < token_inputs; at += LANES * CHUNK) {
  const int slot = at / width;
  const int pair = token * top_k + slot;
  const bool is_shared = HAS_SHARED && slot == top_k;
  const ulong first_row = is_shared ? 0ul : ulong(experts[places[pair]]) * ulong(hidden);
  float weight = is_shared ? 1.0f : static_cast<float>(weights[pair]);
  if (IS_GATED && is_shared) {
    weight = logistic(static_cast<float>(shared_gates[token]));
  }
  const auto own_codes = is_shared ? shared_codes : codes;
  const auto own_scales = is_shared ? shared_scales : scales;
  const auto own_biases = is_shared ? shared_biases : biases;
  float inputs[CHUNK];
  const float sum = load_inputs<CHUNK>(activated + token * token_inputs + at, inputs);
  for (int column = 0; column < COLUMNS; column++) {
    const ulong first = (first_row + ulong(first_column + column)) * ulong(width) + ulong(at - slot * width);
    totals[column] +=
        weight * chunk_product<BITS, MODE>(own_codes, own_scales, own_biases, first, group_shift, inputs, sum);
    if (HAS_BIAS && at == slot * width) {
      totals[column] += weight * static_cast<float>(offsets[first_row + ulong(first_column + column)]);
    }
  }
}

for (int column = 0; column < COLUMNS; column++) {
  const int target = token * hidden + first_column + column;
  const float total = simd_sum(totals[column]);
  if (lane == 0) {
    out[target] = static_cast<T>(ADDS_RESIDUAL ? total + static_cast<float>(residual[target]) : total);
  }
}
