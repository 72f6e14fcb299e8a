// Joins the partitions of a decode kernel: each counts by its share of the softmax's denominator.
//
// A threadgroup serves one query head of one row, and its simdgroups take turns at the partitions.
//
//   partials    float  [partitions, query heads, HEAD_SIZE]
//   log_sums    float  [partitions, query heads]
//   row_starts  int    [rows + 1]: row r owns partitions row_starts[r] up to row_starts[r + 1], at least one
//   attended    T      [rows, query heads, HEAD_SIZE]

#include <metal_simdgroup>

static constant constexpr int LANES = 32;
static constant constexpr int SIMDGROUPS = 8;

// ---- kernel body ----

constexpr int LANE_ELEMENTS = HEAD_SIZE / LANES;

threadgroup float outputs[SIMDGROUPS * HEAD_SIZE];

const int lane = int(thread_index_in_simdgroup);
const int simd_index = int(simdgroup_index_in_threadgroup);
const int query_heads = log_sums_shape[1];
const int head = int(threadgroup_position_in_grid.y);
const int row = int(threadgroup_position_in_grid.z);
const int first_partition = row_starts[row];
const int end_partition = row_starts[row + 1];

// Every simdgroup works out the denominator for itself, which is cheaper than a barrier.
float top = Limits<float>::finite_min;
for (int partition = first_partition + lane; partition < end_partition; partition += LANES) {
  const float log_sum = log_sums[partition * query_heads + head];
  top = max(top, log_sum);
}
top = simd_max(top);
float sum = 0.0f;
for (int partition = first_partition + lane; partition < end_partition; partition += LANES) {
  sum += fast::exp2(log_sums[partition * query_heads + head] - top);
}
sum = simd_sum(sum);

float output[LANE_ELEMENTS];
for (int i = 0; i < LANE_ELEMENTS; i++) {
  output[i] = 0.0f;
}
for (int partition = first_partition + simd_index; partition < end_partition; partition += SIMDGROUPS) {
  const int partial = partition * query_heads + head;
  const float weight = fast::exp2(log_sums[partial] - top);
  for (int i = 0; i < LANE_ELEMENTS; i++) {
    output[i] += weight * partials[partial * HEAD_SIZE + i * LANES + lane];
  }
}
for (int i = 0; i < LANE_ELEMENTS; i++) {
  outputs[simd_index * HEAD_SIZE + i * LANES + lane] = output[i];
}
threadgroup_barrier(mem_flags::mem_threadgroup); // Every simdgroup's output is shared.

for (int element = simd_index * LANES + lane; element < HEAD_SIZE; element += SIMDGROUPS * LANES) {
  float total = 0.0f;
  for (int other = 0; other < SIMDGROUPS; other++) {
    total += outputs[other * HEAD_SIZE + element];
  }
  attended[(row * query_heads + head) * HEAD_SIZE + element] = static_cast<T>(total / sum);
}
