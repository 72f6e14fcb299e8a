// The ops that treat each row by itself.
#pragma once

#include "vector.h"

inline float norm_gain(const float* x, float eps, long width) {
  Floats squares = {};
  for (long i = 0; i < width; i += kLanes) {
    const Floats some = load_some(x + i, width - i);
    squares = multiply_add(some, some, squares);
  }
  return 1 / sqrtf(fold<Fold::kSum>(squares) / width + eps);
}

// `out` may be `x`, and `weight` may be null.
inline void normalize_row(const float* x, const float* weight, float eps, long width, float* out) {
  const float gain = norm_gain(x, eps, width);
  for (long i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
    store_some(out + i, load_some(x + i, left) * gain * (weight ? load_some(weight + i, left) : splat(1)), left);
}

void rms_norm(Workspace& workspace, const NormArgs& args) {
  for_each_row(workspace, args.rows, args.width, [&](long row) {
    const long first = row * args.width;
    normalize_row(args.x + first, args.weight, args.eps, args.width, args.out + first);
    if (!args.residual) return;
    for (long i = first, left = args.width; left > 0; i += kLanes, left -= kLanes)
      store_some(args.out + i, (load_some(args.out + i, left) + load_some(args.residual + i, left)) * args.factor,
                 left);
  });
}

void layer_norm(Workspace& workspace, const LayerNormArgs& args) {
  for_each_row(workspace, args.rows, args.width, [&](long row) {
    const float* x = args.x + row * args.width;
    float* out = args.out + row * args.width;
    Floats sums = {};
    for (long i = 0; i < args.width; i += kLanes) sums += load_some(x + i, args.width - i);
    const float mean = fold<Fold::kSum>(sums) / args.width;
    for (long i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes)
      store_some(out + i, load_some(x + i, left) - mean, left);
    const float gain = norm_gain(out, args.eps, args.width);
    for (long i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      const Floats normed = load_some(out + i, left) * gain;
      store_some(out + i, multiply_add(normed, load_some(args.weight + i, left), load_some(args.bias + i, left)), left);
    }
  });
}

INLINE Floats silu(Floats x) {
  const Floats decay = exp_negative(smaller(x, -x));
  return (x < 0 ? x * decay : x) / (1 + decay);
}

INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp_negative(smaller(x, -x));
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

void swiglu(Workspace& workspace, const SwigluArgs& args) {
  const Activation rule = args.activation;
  for_each_row(workspace, args.rows, args.width, [&](long row) {
    const float *gates = args.gates + row * args.stride, *ups = args.ups + row * args.stride;
    const Floats limit = splat(rule.limit);
    for (long i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      const Floats gate = smaller(limit, load_some(gates + i, left));
      const Floats up = larger(-limit, smaller(limit, load_some(ups + i, left))) + rule.up_offset;
      const Floats slope = multiply_add(gate * rule.cubic, gate, splat(rule.slope));
      store_some(args.out + row * args.width + i, gate * sigmoid(slope * gate) * up, left);
    }
  });
}

// The normal distribution's share below x, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
  constexpr float kStep = 0.2316419f, kDensityAtZero = 0.39894228f;
  constexpr float kSeries[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  const Floats t = 1 / multiply_add(larger(x, -x), splat(kStep), splat(1));
  Floats series = splat(1.330274429f);
  UNROLLED for (float coefficient : kSeries) series = multiply_add(series, t, splat(coefficient));
  const Floats tail = exp_negative(x * x * -0.5f) * kDensityAtZero * series * t;
  return x < 0 ? tail : 1 - tail;
}

void gelu(Workspace& workspace, const GeluArgs& args) {
  constexpr float kSlope = 1.59576912f, kCubic = kSlope * 0.044715f;
  for_each_row(workspace, args.rows, args.width, [&](long row) {
    for (long i = row * args.width, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      const Floats x = load_some(args.x + i, left);
      const Floats share = args.is_exact ? normal_cdf(x) : sigmoid(x * multiply_add(x * kCubic, x, splat(kSlope)));
      store_some(args.out + i, x * share, left);
    }
  });
}

void sigmoid_gate(Workspace& workspace, const GateArgs& args) {
  for_each_row(workspace, args.rows, args.width, [&](long row) {
    const Floats of_row = args.per_row ? sigmoid(splat(args.gates[row])) : Floats{};
    for (long i = row * args.width, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      const Floats gate = args.per_row ? of_row : sigmoid(load_some(args.gates + i, left));
      const Floats base = args.residual ? load_some(args.residual + i, left) : Floats{};
      store_some(args.out + i, multiply_add(load_some(args.x + i, left), gate, base), left);
    }
  });
}
