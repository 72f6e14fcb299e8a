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
