// A sigmoid router's top-k. A simdgroup serves one token, and lane j keeps its j-th expert.
//
// Experts are chosen by their sigmoid plus a bias, from the TOP_GROUPS groups whose best two add up to most.
//
//   logits   T      [tokens, EXPERTS]
//   bias     float  [EXPERTS]
//   experts  uint   [tokens, top_k], the best first
//   weights  T      [tokens, top_k]: the sigmoids times `scale`, and divided by their sum if NORMALIZE

#include "ranking.h"
#include "sigmoid.h"

static constant constexpr float LEAST_TOTAL = 1e-20f;

// ---- kernel body ----

constexpr int GROUP_SIZE = EXPERTS / GROUPS;

threadgroup float scores[EXPERTS];

const int lane = int(thread_index_in_simdgroup);
const int token = int(threadgroup_position_in_grid.y);
const int row = token * EXPERTS;

for (int i = lane; i < EXPERTS; i += LANES) {
  scores[i] = logistic(static_cast<float>(logits[row + i])) + bias[i];
}
simdgroup_barrier(mem_flags::mem_threadgroup);

if (TOP_GROUPS < GROUPS) {
  // Lane g serves group g.
  float best = Limits<float>::finite_min;
  float second = best;
  for (int i = 0; lane < GROUPS && i < GROUP_SIZE; i++) {
    const float score = scores[lane * GROUP_SIZE + i];
    second = max(second, min(best, score));
    best = max(best, score);
  }
  const float sum = lane < GROUPS ? best + second : 0.0f;
  int rank = 0;
  for (int other = 0; other < GROUPS; other++) {
    const float theirs = simd_shuffle(sum, ushort(other));
    rank += theirs > sum || (theirs == sum && other < lane) ? 1 : 0;
  }
  for (int i = 0; lane < GROUPS && rank >= TOP_GROUPS && i < GROUP_SIZE; i++) {
    scores[lane * GROUP_SIZE + i] = Limits<float>::finite_min;
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

Ranked found = above_all();
int expert = 0;
for (int turn = 0; turn < top_k; turn++) {
  found = best_after(found, &scores[0], 0, EXPERTS, lane);
  if (turn == lane) {
    expert = found.index;
  }
}

const float weight = lane < top_k ? logistic(static_cast<float>(logits[row + expert])) : 0.0f;
const float total = NORMALIZE ? simd_sum(weight) + LEAST_TOTAL : 1.0f;
if (lane < top_k) {
  experts[token * top_k + lane] = uint(expert);
  weights[token * top_k + lane] = static_cast<T>(weight / total * scale);
}
