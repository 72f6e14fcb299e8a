// Attention of one query token over one partition of its paged context.
//
// A threadgroup serves (up to 8 query heads of one KV head) x (one partition). Those heads are the rows of
// 8x8 matrix products, so each K and V element is loaded once for all of them, and no dot product needs a
// reduction across lanes. The simdgroups take turns at 16-token tiles, and add up their results at the end.
//
//   queries     any    [rows, query heads, HEAD_SIZE]
//   pool        PoolT  [slots, K heads then V heads, HEAD_SIZE]    slot = page * page_tokens + offset
//   unstored    PoolT  more slots, which hold the drafts of a round
//   tables      int    the pages of every row, end to end
//   partitions  int    [partitions, 4]: row, where its pages start in tables, first position, end position.
//                      With -1 for the pages, the positions are slots of `unstored`.
//   attended    OutT   [partitions, query heads, HEAD_SIZE]        normalised within the partition
//   log_sums    float  [partitions, query heads]                   log2 of the softmax's denominator
//
// Memory is read in quads, which are vectors of four elements. In an int8 pool, PoolT is uint: a word holds
// the codes of a quad, and each head ends in one more word, its float scale.

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>

static constant constexpr int LANES = 32;
static constant constexpr int SIMDGROUPS = 4;
static constant constexpr int SIDE = 8;
// No page is smaller, so a tile never straddles two.
static constant constexpr int TILE_TOKENS = 16;
static constant constexpr int TILE_BLOCKS = TILE_TOKENS / SIDE;
static constant constexpr int LANES_PER_ROW = 4;
static constant constexpr int PARTITION_FIELDS = 4;

// A lane holds cells (row, column) and (row, column + 1) of an 8x8 matrix. MLX's matrix kernels rely on the
// same layout:
//
//   columns    0-1  2-3  4-5  6-7
//   row 0        0    1    8    9
//   row 1        2    3   10   11
//   row 2        4    5   12   13
//   row 3        6    7   14   15      and rows 4 to 7 likewise, in lanes 16 to 31
struct Cell {
  int row;
  int column;
};

METAL_FUNC Cell cell_of(int lane) {
  Cell cell;
  cell.row = (lane / 16) * 4 + (lane / 2) % 4;
  cell.column = ((lane / 8) % 2) * 4 + (lane % 2) * 2;
  return cell;
}

METAL_FUNC float row_max(float x) {
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return max(x, simd_shuffle_xor(x, ushort(8)));
}

METAL_FUNC float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

// This lane's cells of a * b + c, from its cells of each.
METAL_FUNC float2 multiply_add(float2 a, float2 b, float2 c) {
  metal::simdgroup_matrix<float, 8, 8> left;
  metal::simdgroup_matrix<float, 8, 8> right;
  metal::simdgroup_matrix<float, 8, 8> addend;
  metal::simdgroup_matrix<float, 8, 8> result;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(addend.thread_elements()) = c;
  simdgroup_multiply_accumulate(result, left, right, addend);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}

// The slots past a tile's last token may hold NaN, which even a weight of zero would let through. So they
// are never read: the last token stands in for them.
template <typename T>
METAL_FUNC float4 load_quad(const device T* head, int slot_size, int token, int last_token, int quad) {
  const device T* start = head + min(token, last_token) * slot_size;
  return float4(reinterpret_cast<const device metal::vec<T, 4>*>(start)[quad]);
}

METAL_FUNC float4 load_quad(const device uint* head, int slot_size, int token, int last_token, int quad) {
  const uint codes = head[min(last_token, token) * slot_size + quad];
  return float4(as_type<char4>(codes));
}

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

METAL_FUNC void mask_tile(thread float2* scores, int last_token, Cell cell) {
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    const int token = block * SIDE + cell.column;
    if (token > last_token) {
      scores[block].x = Limits<float>::finite_min;
    }
    if (token + 1 > last_token) {
      scores[block].y = Limits<float>::finite_min;
    }
  }
}

// One step of the online softmax. Turns scores into weights, and returns the factor by which all that was
// accumulated before must shrink. `top` covers the whole row, `sum` only this lane's columns.
METAL_FUNC float online_softmax(thread float2* scores, thread float& top, thread float& sum) {
  float new_top = top;
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    new_top = max(new_top, max(scores[block].x, scores[block].y));
  }
  new_top = row_max(new_top);
  const float shrink = fast::exp2(top - new_top);
  top = new_top;
  sum *= shrink;
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    scores[block] = float2(fast::exp2(scores[block].x - top), fast::exp2(scores[block].y - top));
    sum += scores[block].x + scores[block].y;
  }
  return shrink;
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

const int partition = int(threadgroup_position_in_grid.z);
const int row = partitions[partition * PARTITION_FIELDS];
const int table_start = partitions[partition * PARTITION_FIELDS + 1];
const int first_position = partitions[partition * PARTITION_FIELDS + 2];
const int end_position = partitions[partition * PARTITION_FIELDS + 3];
const bool is_stored = table_start >= 0;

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

const int first_tile = first_position + simd_index * TILE_TOKENS;
for (int tile = first_tile; tile < end_position; tile += SIMDGROUPS * TILE_TOKENS) {
  // Keeps the compiler from hoisting the staged queries out of the loop and into registers.
  simdgroup_barrier(mem_flags::mem_threadgroup);
  const int slot = is_stored ? tables[table_start + tile / page_tokens] * page_tokens + tile % page_tokens : tile;
  const device PoolT* keys = (is_stored ? pool : unstored) + ulong(slot) * ulong(slot_size) + kv_head * HEAD_STRIDE;
  const device PoolT* values = keys + kv_heads * HEAD_STRIDE;
  const int last_token = end_position - 1 - tile;
  const float lane_scale = load_scale(keys, values, slot_size, last_token, lane, HEAD_QUADS);

  float2 scores[TILE_BLOCKS];
  score_tile<PoolT, HEAD_QUADS>(
      staged + cell.row * STAGED_ROW_QUADS, keys, slot_size, last_token, cell, scores);
  if (IS_INT8) {
    scale_tile(scores, lane_scale, 0, cell);
  }
  mask_tile(scores, last_token, cell);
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

float overall_top = top;
for (int other = 0; other < SIMDGROUPS; other++) {
  const float other_top = tops[other * SIDE + cell.row];
  overall_top = max(overall_top, other_top);
}
float overall_sum = 0.0f;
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

const int first_output = partition * query_heads + first_head;
for (int i = thread_index; i < head_count * HEAD_QUADS; i += SIMDGROUPS * LANES) {
  const float4 total = staged[(i / HEAD_QUADS) * STAGED_ROW_QUADS + i % HEAD_QUADS];
  for (int j = 0; j < 4; j++) {
    attended[first_output * HEAD_SIZE + 4 * i + j] = static_cast<OutT>(total[j]);
  }
}
if (simd_index == 0 && cell.column == 0 && cell.row < head_count) {
  log_sums[first_output + cell.row] = overall_top + metal::log2(overall_sum);
}
