// Attention of one query token over one partition of its paged context.
//
// A threadgroup serves (up to 8 query heads of one KV head) x (one partition). Those heads are the rows of
// 8x8 matrix products, so each K and V element is loaded once for all of them, and no dot product needs a
// reduction across lanes. The simdgroups take turns at 16-token tiles, and add up their results at the end.
//
// tiles.h draws the buffers. With HAS_SINKS there is one more:
//
//   sinks       float  [query heads]: a score without a value, which a row's first partition counts

#include "tiles.h"

static constant constexpr int SIMDGROUPS = 4;

// The scales of an int8 tile, one to a lane: those of its 16 keys, then those of its 16 values.
METAL_FUNC float load_scale(
    const device uint* keys, const device uint* values, int slot_size, int last_token, int lane, int word) {
  const device uint* head = lane < TILE_TOKENS ? keys : values;
  return as_type<float>(head[min(last_token, lane % TILE_TOKENS) * slot_size + word]);
}

template <typename T>
METAL_FUNC float load_scale(const device T*, const device T*, int, int, int, int) {
  return 1.0f;
}

// A token's scale is common to all its codes, so it can multiply the token's score or weight instead.
METAL_FUNC void scale_tile(thread float2* cells, float lane_scale, int first_lane, Cell cell) {
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    const int holder = first_lane + block * SIDE + cell.column;
    cells[block].x *= simd_shuffle(lane_scale, ushort(holder));
    cells[block].y *= simd_shuffle(lane_scale, ushort(holder + 1));
  }
}

// scores[heads, tokens] = Q * transposed K. A dot product may take its terms in any order, so each of the
// four elements of a quad goes to a product of its own.
template <typename T, int HEAD_QUADS>
METAL_FUNC void score_tile(
    const threadgroup float4* query,
    const device T* keys,
    int slot_size,
    int last_token,
    Cell cell,
    thread float2* scores) {
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    scores[block] = float2(0.0f);
  }
  MLX_MTL_PRAGMA_UNROLL
  for (int quad = 0; quad < HEAD_QUADS; quad += SIDE) {
    const float4 q0 = query[quad + cell.column];
    const float4 q1 = query[quad + cell.column + 1];
    MLX_MTL_PRAGMA_UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
      const int token = block * SIDE + cell.column;
      const float4 k0 = load_quad(keys, slot_size, token, last_token, quad + cell.row);
      const float4 k1 = load_quad(keys, slot_size, token + 1, last_token, quad + cell.row);
      MLX_MTL_PRAGMA_UNROLL
      for (int i = 0; i < 4; i++) {
        scores[block] = multiply_add(float2(q0[i], q1[i]), float2(k0[i], k1[i]), scores[block]);
      }
    }
  }
}

// output[heads, elements] = output * shrink + weights * V. A lane's output[i] is quad 4 * i + column / 2.
template <typename T, int LANE_QUADS>
METAL_FUNC void accumulate_tile(
    const thread float2* weights,
    float shrink,
    const device T* values,
    int slot_size,
    int last_token,
    Cell cell,
    thread float4* output) {
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < LANE_QUADS; i++) {
    const int quad = i * LANES_PER_ROW + cell.column / 2;
    float2 low = float2(output[i].x, output[i].y) * shrink;
    float2 high = float2(output[i].z, output[i].w) * shrink;
    MLX_MTL_PRAGMA_UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
      const float4 v = load_quad(values, slot_size, block * SIDE + cell.row, last_token, quad);
      low = multiply_add(weights[block], float2(v.x, v.y), low);
      high = multiply_add(weights[block], float2(v.z, v.w), high);
    }
    output[i] = float4(low.x, low.y, high.x, high.y);
  }
}

// ---- kernel body ----

constexpr int HEAD_QUADS = HEAD_SIZE / 4;
constexpr int LANE_QUADS = HEAD_QUADS / LANES_PER_ROW;
constexpr bool IS_INT8 = metal::is_same_v<PoolT, uint>;
constexpr int HEAD_STRIDE = IS_INT8 ? HEAD_QUADS + 1 : HEAD_SIZE;
// The spare quad staggers the rows across memory banks.
constexpr int STAGED_ROW_QUADS = HEAD_QUADS + 1;

// Holds the queries, which would crowd the registers, and afterwards the sum of the outputs.
threadgroup float4 staged[SIDE * STAGED_ROW_QUADS];
threadgroup float tops[SIMDGROUPS * SIDE];
threadgroup float sums[SIMDGROUPS * SIDE];

const int simd_index = int(simdgroup_index_in_threadgroup);
const int lane = int(thread_index_in_simdgroup);
const int thread_index = simd_index * LANES + lane;
const Cell cell = cell_of(lane);

const int query_heads = queries_shape[1];
const int kv_heads = pool_shape[1] / 2;
const int group_heads = query_heads / kv_heads;
const int slot_size = 2 * kv_heads * HEAD_STRIDE;
const int kv_head = int(threadgroup_position_in_grid.y);
const int skipped_heads = int(threadgroup_position_in_grid.x) * SIDE;
const int first_head = kv_head * group_heads + skipped_heads;
const int head_count = min(group_heads - skipped_heads, int(SIDE));

const int index = int(threadgroup_position_in_grid.z);
const Partition partition = read_partition(partitions + index * PARTITION_FIELDS);
const int row = partition.row;

// Scores are kept in base 2, whose exponential is one instruction.
const float query_scale = scale * M_LOG2E_F;
for (int i = thread_index; i < SIDE * HEAD_QUADS; i += SIMDGROUPS * LANES) {
  const int head = i / HEAD_QUADS;
  float4 query = float4(0.0f);
  if (head < head_count) {
    const int start = (row * query_heads + first_head) * HEAD_SIZE + 4 * i;
    for (int j = 0; j < 4; j++) {
      query[j] = static_cast<float>(queries[start + j]) * query_scale;
    }
  }
  staged[head * STAGED_ROW_QUADS + i % HEAD_QUADS] = query;
}
threadgroup_barrier(mem_flags::mem_threadgroup); // The queries are staged.

// Finite, so that a simdgroup that gets no tile adds zero rather than NaN.
float top = Limits<float>::finite_min;
float sum = 0.0f;
float4 output[LANE_QUADS];
MLX_MTL_PRAGMA_UNROLL
for (int i = 0; i < LANE_QUADS; i++) {
  output[i] = float4(0.0f);
}

const int first_tile = partition.first_tile + simd_index * TILE_TOKENS;
for (int tile = first_tile; tile < partition.end_position; tile += SIMDGROUPS * TILE_TOKENS) {
  // Keeps the compiler from hoisting the staged queries out of the loop and into registers.
  simdgroup_barrier(mem_flags::mem_threadgroup);
  const device PoolT* keys =
      find_tile(partition, tile, pool, unstored, tables, page_tokens, slot_size) + kv_head * HEAD_STRIDE;
  const device PoolT* values = keys + kv_heads * HEAD_STRIDE;
  const int last_token = partition.end_position - 1 - tile;
  const float lane_scale = load_scale(keys, values, slot_size, last_token, lane, HEAD_QUADS);

  float2 scores[TILE_BLOCKS];
  score_tile<PoolT, HEAD_QUADS>(
      staged + cell.row * STAGED_ROW_QUADS, keys, slot_size, last_token, cell, scores);
  if (IS_INT8) {
    scale_tile(scores, lane_scale, 0, cell);
  }
  mask_tile(scores, partition.first_position - tile, last_token, cell);
  const float shrink = online_softmax(scores, top, sum);
  if (IS_INT8) {
    scale_tile(scores, lane_scale, TILE_TOKENS, cell);
  }
  accumulate_tile<PoolT, LANE_QUADS>(scores, shrink, values, slot_size, last_token, cell, output);
}

sum = row_sum(sum);
if (cell.column == 0) {
  tops[simd_index * SIDE + cell.row] = top;
  sums[simd_index * SIDE + cell.row] = sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup); // The sums are shared, and the queries are done with.

const bool is_first = index == 0 || partitions[(index - 1) * PARTITION_FIELDS] != row;
const bool has_sink = HAS_SINKS && is_first && cell.row < head_count;
const float sink = has_sink ? static_cast<float>(sinks[first_head + cell.row]) * M_LOG2E_F : top;
float overall_top = max(top, sink);
for (int other = 0; other < SIMDGROUPS; other++) {
  const float other_top = tops[other * SIDE + cell.row];
  overall_top = max(overall_top, other_top);
}
float overall_sum = has_sink ? fast::exp2(sink - overall_top) : 0.0f;
for (int other = 0; other < SIMDGROUPS; other++) {
  overall_sum += sums[other * SIDE + cell.row] * fast::exp2(tops[other * SIDE + cell.row] - overall_top);
}
const float share = fast::exp2(top - overall_top) / overall_sum;

// Taking turns needs a quarter of the threadgroup memory, so more threadgroups fit on a core.
for (int turn = 0; turn < SIMDGROUPS; turn++) {
  if (turn == simd_index) {
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < LANE_QUADS; i++) {
      const int quad = cell.row * STAGED_ROW_QUADS + i * LANES_PER_ROW + cell.column / 2;
      float4 total = output[i] * share;
      if (turn > 0) {
        total += staged[quad];
      }
      staged[quad] = total;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // This turn's output is added.
}

const int first_output = index * query_heads + first_head;
for (int i = thread_index; i < head_count * HEAD_QUADS; i += SIMDGROUPS * LANES) {
  const float4 total = staged[(i / HEAD_QUADS) * STAGED_ROW_QUADS + i % HEAD_QUADS];
  for (int j = 0; j < 4; j++) {
    attended[first_output * HEAD_SIZE + 4 * i + j] = static_cast<OutT>(total[j]);
  }
}
if (simd_index == 0 && cell.column == 0 && cell.row < head_count) {
  log_sums[first_output + cell.row] = overall_top + metal::log2(overall_sum);
}
