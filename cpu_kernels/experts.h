// Mixture of experts. A pair is a token and one of its chosen experts: pair =
// token * top_k + rank.
#pragma once

#include "linear.h"
#include "rowwise.h"

// Best first. A NaN never wins a comparison, but the result is still `top_k`
// different experts.
inline void choose_experts(const float* logits, long count, long top_k, int32_t* chosen) {
  for (long expert = 0; expert < count; expert++) {
    long rank = smaller(expert, top_k);
    for (; rank > 0 && logits[expert] > logits[chosen[rank - 1]]; rank--)
      if (rank < top_k) chosen[rank] = chosen[rank - 1];
    if (rank < top_k) chosen[rank] = int32_t(expert);
  }
}

void route(Workspace& workspace, const RouteArgs& args) {
  for_each_row(workspace, args.tokens, args.expert_count * args.top_k, [&](long token) {
    const float* logits = args.logits + token * args.expert_count;
    int32_t* chosen = args.experts + token * args.top_k;
    choose_experts(logits, args.expert_count, args.top_k, chosen);
    const auto share = [&](long expert) { return expf(logits[expert] - logits[chosen[0]]); };
    float total = 0;
    for (long i = 0; i < (args.normalize ? args.top_k : args.expert_count); i++)
      total += share(args.normalize ? chosen[i] : i);
    for (long rank = 0; rank < args.top_k; rank++)
      args.weights[token * args.top_k + rank] =
          share(chosen[rank]) / total * (args.scales ? args.scales[chosen[rank]] : 1);
  });
}

// Rules out the experts of all but the best groups. A group counts by the sum of its best two.
inline void keep_best_groups(float* scores, long count, const SigmoidRule& rule) {
  const long size = count / rule.groups;
  std::vector<float> sums(rule.groups);
  std::vector<int32_t> ranked(rule.groups);
  for (long group = 0; group < rule.groups; group++) {
    int32_t best[2];
    choose_experts(scores + group * size, size, 2, best);
    sums[group] = scores[group * size + best[0]] + scores[group * size + best[1]];
  }
  choose_experts(sums.data(), rule.groups, rule.groups, ranked.data());
  for (long rank = rule.top_groups; rank < rule.groups; rank++)
    std::fill_n(scores + ranked[rank] * size, size, -INFINITY);
}

void route_sigmoid(Workspace& workspace, const RouteArgs& args, const SigmoidRule& rule) {
  constexpr float kLeastTotal = 1e-20f;
  const long count = args.expert_count;
  float* scratch = reinterpret_cast<float*>(workspace.scratch(args.tokens * count * sizeof(float)));
  for_each_row(workspace, args.tokens, count * args.top_k, [&](long token) {
    const float* logits = args.logits + token * count;
    float *scores = scratch + token * count, *weights = args.weights + token * args.top_k;
    int32_t* chosen = args.experts + token * args.top_k;
    for (long i = 0, left = count; left > 0; i += kLanes, left -= kLanes)
      store_some(scores + i, sigmoid(load_some(logits + i, left)) + load_some(rule.bias + i, left), left);
    if (rule.top_groups < rule.groups) keep_best_groups(scores, count, rule);
    choose_experts(scores, count, args.top_k, chosen);
    float total = kLeastTotal;
    for (long rank = 0; rank < args.top_k; rank++) total += weights[rank] = sigmoid(splat(logits[chosen[rank]]))[0];
    for (long rank = 0; rank < args.top_k; rank++) weights[rank] *= args.normalize ? rule.scale / total : rule.scale;
  });
}

// Sorts the pairs by expert, so that each chosen expert is read once and no
// other is read at all.
void expert_linear(Workspace& workspace, const ExpertLinearArgs& args) {
  Product product(workspace, args.weights.format, args.x, args.pairs / args.pairs_per_input, args.pairs,
                  args.expert_count * sizeof(long));
  long* next_row = reinterpret_cast<long*>(product.extra);
  memset(next_row, 0, args.expert_count * sizeof(long));
  for (long pair = 0; pair < args.pairs; pair++)
    if (args.experts[pair] != kElsewhere) next_row[args.experts[pair]]++;
  const long expert_bytes = packed_bytes(args.weights.format);
  for (long expert = 0, first = 0; expert < args.expert_count; expert++) {
    const long count = next_row[expert];
    const float* bias = args.bias ? args.bias + expert * args.weights.format.outputs : nullptr;
    if (count) product.add(args.weights.data + expert * expert_bytes, bias, first, count);
    next_row[expert] = first;
    first += count;
  }
  for (long pair = 0; pair < args.pairs; pair++) {
    float* out = args.out + pair * args.out_stride;
    if (args.experts[pair] == kElsewhere)
      memset(out, 0, args.weights.format.outputs * sizeof(float));
    else
      product.rows[next_row[args.experts[pair]]++] = {product.input(pair / args.pairs_per_input), nullptr, out};
  }
  product.run();
}

void combine(Workspace& workspace, const CombineArgs& args) {
  for_each_row(workspace, args.tokens, args.width * args.top_k, [&](long token) {
    for (long i = 0; i < args.width; i += kLanes) {
      const long left = args.width - i, offset = token * args.width + i;
      Floats sum = {};
      for (long pair = token * args.top_k; pair < (token + 1) * args.top_k; pair++)
        sum = multiply_add(load_some(args.outputs + pair * args.width + i, left), splat(args.weights[pair]),
                           sum);
      if (args.residual) sum += load_some(args.residual + offset, left);
      store_some(args.out + offset, sum, left);
    }
  });
}
