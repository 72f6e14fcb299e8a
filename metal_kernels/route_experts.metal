// The router's top-k with its softmax. A simdgroup serves one token, and lane j keeps its j-th expert.
//
//   logits   T     [tokens, all experts]
//   experts  uint  [tokens, top_k], the likeliest first
//   weights  T     [tokens, top_k]: a softmax over the chosen if AMONG_CHOSEN, and else over all
//   scales   float [all experts], which multiply the weights if SCALED

#include "ranking.h"

// ---- kernel body ----

const int lane = int(thread_index_in_simdgroup);
const int token = int(threadgroup_position_in_grid.y);
const int expert_count = logits_shape[1];
const int row = token * expert_count;

Ranked found = above_all();
int expert = 0;
for (int turn = 0; turn < top_k; turn++) {
  found = best_after(found, logits + row, 0, expert_count, lane);
  if (turn == lane) {
    expert = found.index;
  }
}

const float logit = static_cast<float>(logits[row + expert]);
const float top = simd_shuffle(logit, ushort(0));
const float weight = lane < top_k ? metal::exp(logit - top) : 0.0f;
float sum = weight;
if (!AMONG_CHOSEN) {
  sum = 0.0f;
  for (int other = lane; other < expert_count; other += LANES) {
    sum += metal::exp(static_cast<float>(logits[row + other]) - top);
  }
}
sum = simd_sum(sum);

if (lane < top_k) {
  experts[token * top_k + lane] = uint(expert);
  weights[token * top_k + lane] = static_cast<T>(weight / sum * (SCALED ? static_cast<float>(scales[expert]) : 1.0f));
}
