// The RMS norm of each head's answer, times silu of its gates. A simdgroup serves one head of one row.
//
//   answers  T      [rows, value heads, size]
//   mixed    T      [rows, width], with the gates from first_gate on
//   norm     float  [size]
//   gated    T      [rows, value heads * size]

#include <metal_simdgroup>
#include "sigmoid.h"

static constant constexpr int LANES = 32;

// ---- kernel body ----

const int lane = int(thread_position_in_grid.x);
const long head = long(thread_position_in_grid.y);
const long row = long(thread_position_in_grid.z);
const int size = answers_shape[2];
const long first = (row * answers_shape[1] + head) * size;
const long gates_at = row * mixed_shape[1] + first_gate + head * size;

float squares = 0.0f;
for (int i = lane; i < size; i += LANES) {
  const float answer = static_cast<float>(answers[first + i]);
  squares += answer * answer;
}
const float gain = 1.0f / metal::precise::sqrt(simd_sum(squares) / float(size) + eps);
for (int i = lane; i < size; i += LANES) {
  const float gate = static_cast<float>(mixed[gates_at + i]);
  const float normed = static_cast<float>(answers[first + i]) * gain * norm[i];
  gated[first + i] = static_cast<T>(normed * gate * logistic(gate));
}
