// The ops that treat each row by itself.
#pragma once

#include "vector.h"

// `out` may be `x`.
inline void normalize_row(const float* x, const float* weight, float eps, long width, float* out) {
  Floats squares = {};
  for (long i = 0; i < width; i += kLanes) {
    const Floats some = load_some(x + i, width - i);
    squares = multiply_add(some, some, squares);
  }
  const float factor = 1 / sqrtf(fold<Fold::kSum>(squares) / width + eps);
  for (long i = 0; i < width; i += kLanes)
    store_some(out + i, load_some(x + i, width - i) * factor * load_some(weight + i, width - i), width - i);
}

void rms_norm(Workspace& workspace, const float* x, const float* weight, float eps, long rows, long width,
              float* out) {
  for_each_row(workspace, rows, width,
               [&](long row) { normalize_row(x + row * width, weight, eps, width, out + row * width); });
}

INLINE Floats silu(Floats x) {
  const Floats decay = exp_negative(smaller(x, -x));
  return (x < 0 ? x * decay : x) / (1 + decay);
}

void swiglu(Workspace& workspace, const float* gate_up, long rows, long width, float* out) {
  for_each_row(workspace, rows, width, [=](long row) {
    const float *gate = gate_up + 2 * row * width, *up = gate + width;
    for (long i = 0; i < width; i += kLanes) {
      const long left = width - i;
      store_some(out + row * width + i, silu(load_some(gate + i, left)) * load_some(up + i, left), left);
    }
  });
}

INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp_negative(smaller(x, -x));
  return (x < 0 ? decay : splat(1)) / (1 + decay);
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
