// (residual + rms_norm(x) * weight) * factor. A threadgroup serves one row.
//
//   x, residual, out  T  [rows, width]
//   weight            T  [width]

#include <metal_simdgroup>

static constant constexpr int LANES = 32;
static constant constexpr int SIMDGROUPS = 8;

// ---- kernel body ----

threadgroup float sums[SIMDGROUPS];

const int lane = int(thread_index_in_simdgroup);
const int simd_index = int(simdgroup_index_in_threadgroup);
const int width = x_shape[1];
const ulong row_start = ulong(threadgroup_position_in_grid.y) * ulong(width);

float squares = 0.0f;
for (int i = simd_index * LANES + lane; i < width; i += SIMDGROUPS * LANES) {
  const float element = static_cast<float>(x[row_start + ulong(i)]);
  squares += element * element;
}
squares = simd_sum(squares);
if (lane == 0) {
  sums[simd_index] = squares;
}
threadgroup_barrier(mem_flags::mem_threadgroup); // Every simdgroup's sum is shared.

const float total = simd_sum(lane < SIMDGROUPS ? sums[lane] : 0.0f);
const float gain = 1.0f / metal::precise::sqrt(total / float(width) + eps);
for (int i = simd_index * LANES + lane; i < width; i += SIMDGROUPS * LANES) {
  const ulong at = row_start + ulong(i);
  const float normed = static_cast<float>(x[at]) * gain * static_cast<float>(weight[i]);
  out[at] = static_cast<T>((static_cast<float>(residual[at]) + normed) * factor);
}
