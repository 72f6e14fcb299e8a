// Attention of one query token over one partition of its paged context, for latents and for heads of 512.
//
// The outputs of such heads would not fit one simdgroup's registers. So here the simdgroups share out a head's
// elements, and all work on the same tile: each multiplies its slice of the keys by every query head, they add
// up their scores, and each then sums its slice of the values. A threadgroup serves HEAD_BLOCKS * 8 query heads.
//
// tiles.h draws the buffers. With a ROTARY_SIZE, a slot has one head: a latent of VALUE_SIZE and then a rotated
// key, each with a scale of its own in an int8 pool. The latent is both key and value, and is loaded once.

#include "tiles.h"

static constant constexpr int SIMDGROUPS = 8;
// The lanes of a matrix row hold a quad each.
static constant constexpr int ROW_ELEMENTS = 4 * LANES_PER_ROW;

template <typename T>
METAL_FUNC float load_scale(const device T*, int, int, int, int) {
  return 1.0f;
}

METAL_FUNC float load_scale(const device uint* head, int slot_size, int token, int last_token, int word) {
  return as_type<float>(head[min(last_token, token) * slot_size + word]);
}

// Loads COUNT quads of each of this lane's tokens, LANES_PER_ROW apart.
template <typename T, int COUNT>
METAL_FUNC void load_slice(
    const device T* head,
    int slot_size,
    int last_token,
    Cell cell,
    int first_quad,
    int scale_word,
    thread float4* quads) {
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    const int token = block * SIDE + cell.row;
    const float scale = load_scale(head, slot_size, token, last_token, scale_word);
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < COUNT; i++) {
      const int quad = first_quad + i * LANES_PER_ROW + cell.column / 2;
      quads[i * TILE_BLOCKS + block] = load_quad(head, slot_size, token, last_token, quad) * scale;
    }
  }
}

// ---- kernel body ----

constexpr bool IS_LATENT = ROTARY_SIZE > 0;
constexpr bool IS_INT8 = metal::is_same_v<PoolT, uint>;
constexpr int HEADS = HEAD_BLOCKS * SIDE;
constexpr int VALUE_QUADS = VALUE_SIZE / (SIMDGROUPS * ROW_ELEMENTS);
// The first few simdgroups take a quad of the rotated key as well.
constexpr int KEY_QUADS = VALUE_QUADS + (IS_LATENT ? 1 : 0);
constexpr int VALUE_STRIDE = IS_INT8 ? VALUE_SIZE / 4 + 1 : VALUE_SIZE;
constexpr int ROTARY_STRIDE = IS_INT8 ? ROTARY_SIZE / 4 + 1 : ROTARY_SIZE;
constexpr int TILE_SCORES = HEADS * TILE_TOKENS;

threadgroup float slices[SIMDGROUPS * TILE_SCORES];
threadgroup float summed[TILE_SCORES];

const int simd_index = int(simdgroup_index_in_threadgroup);
const int lane = int(thread_index_in_simdgroup);
const Cell cell = cell_of(lane);

const int query_heads = queries_shape[1];
const int kv_heads = IS_LATENT ? 1 : pool_shape[1] / 2;
const int group_heads = query_heads / kv_heads;
const int slot_size = IS_LATENT ? VALUE_STRIDE + ROTARY_STRIDE : 2 * kv_heads * VALUE_STRIDE;
const int kv_head = int(threadgroup_position_in_grid.y);
const int skipped_heads = int(threadgroup_position_in_grid.x) * HEADS;
const int first_head = kv_head * group_heads + skipped_heads;
const int head_count = min(group_heads - skipped_heads, int(HEADS));
const int index = int(threadgroup_position_in_grid.z);
const Partition partition = read_partition(partitions + index * PARTITION_FIELDS);
const int first_quad = simd_index * VALUE_QUADS * LANES_PER_ROW;
const bool has_rotary = simd_index * ROW_ELEMENTS < ROTARY_SIZE;

// The queries are the right side of the products: a matrix's rows are elements, and its columns heads. A quad of
// keys fills two matrices, so row r of the first is element r % 2 of quad r / 2, and of the second two further.
float4 query[HEAD_BLOCKS * KEY_QUADS];
MLX_MTL_PRAGMA_UNROLL
for (int entry = 0; entry < HEAD_BLOCKS * KEY_QUADS; entry++) {
  const int i = entry % KEY_QUADS;
  const int start = i < VALUE_QUADS ? 4 * first_quad + i * ROW_ELEMENTS : VALUE_SIZE + simd_index * ROW_ELEMENTS;
  query[entry] = float4(0.0f);
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < 4; j++) {
    const int head = entry / KEY_QUADS * SIDE + cell.column + j % 2;
    const int element = start + cell.row / 2 * 4 + j / 2 * 2 + cell.row % 2;
    if (head < head_count && (i < VALUE_QUADS || has_rotary)) {
      const int first_element = (partition.row * query_heads + first_head + head) * (VALUE_SIZE + ROTARY_SIZE);
      query[entry][j] = static_cast<float>(queries[first_element + element]) * scale * M_LOG2E_F;
    }
  }
}

float tops[HEAD_BLOCKS];
float sums[HEAD_BLOCKS];
float4 output[HEAD_BLOCKS * VALUE_QUADS];
MLX_MTL_PRAGMA_UNROLL
for (int entry = 0; entry < HEAD_BLOCKS * VALUE_QUADS; entry++) {
  tops[entry / VALUE_QUADS] = Limits<float>::finite_min;
  sums[entry / VALUE_QUADS] = 0.0f;
  output[entry] = float4(0.0f);
}

for (int tile = partition.first_tile; tile < partition.end_position; tile += TILE_TOKENS) {
  const device PoolT* keys =
      find_tile(partition, tile, pool, unstored, tables, page_tokens, slot_size) + kv_head * VALUE_STRIDE;
  const int last_token = partition.end_position - 1 - tile;
  float4 held[KEY_QUADS * TILE_BLOCKS];
  load_slice<PoolT, VALUE_QUADS>(keys, slot_size, last_token, cell, first_quad, VALUE_SIZE / 4, held);
  if (IS_LATENT && has_rotary) {
    load_slice<PoolT, 1>(
        keys + VALUE_STRIDE,
        slot_size,
        last_token,
        cell,
        simd_index * LANES_PER_ROW,
        ROTARY_SIZE / 4,
        held + (KEY_QUADS - 1) * TILE_BLOCKS);
  }

  MLX_MTL_PRAGMA_UNROLL
  for (int entry = 0; entry < HEAD_BLOCKS * TILE_BLOCKS; entry++) {
    const int heads = entry / TILE_BLOCKS;
    const int block = entry % TILE_BLOCKS;
    float2 scores = float2(0.0f);
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < KEY_QUADS; i++) {
      if (i < VALUE_QUADS || has_rotary) {
        const float4 k = held[i * TILE_BLOCKS + block];
        const float4 q = query[heads * KEY_QUADS + i];
        scores = multiply_add(float2(k.x, k.y), float2(q.x, q.y), scores);
        scores = multiply_add(float2(k.z, k.w), float2(q.z, q.w), scores);
      }
    }
    const int target = simd_index * TILE_SCORES + (heads * SIDE + cell.column) * TILE_TOKENS + block * SIDE + cell.row;
    slices[target] = scores.x;
    slices[target + TILE_TOKENS] = scores.y;
  }
  if (!IS_LATENT) {
    load_slice<PoolT, VALUE_QUADS>(
        keys + kv_heads * VALUE_STRIDE, slot_size, last_token, cell, first_quad, VALUE_SIZE / 4, held);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // Every slice's scores are shared.

  for (int i = simd_index * LANES + lane; i < TILE_SCORES; i += SIMDGROUPS * LANES) {
    float total = 0.0f;
    for (int other = 0; other < SIMDGROUPS; other++) {
      total += slices[other * TILE_SCORES + i];
    }
    summed[i] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // The scores are added up.

  MLX_MTL_PRAGMA_UNROLL
  for (int heads = 0; heads < HEAD_BLOCKS; heads++) {
    float2 weights[TILE_BLOCKS];
    MLX_MTL_PRAGMA_UNROLL
    for (int block = 0; block < TILE_BLOCKS; block++) {
      const int source = (heads * SIDE + cell.row) * TILE_TOKENS + block * SIDE + cell.column;
      weights[block] = float2(summed[source], summed[source + 1]);
    }
    mask_tile(weights, partition.first_position - tile, last_token, cell);
    const float shrink = online_softmax(weights, tops[heads], sums[heads]);
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VALUE_QUADS; i++) {
      const float4 before = output[heads * VALUE_QUADS + i] * shrink;
      float2 low = float2(before.x, before.y);
      float2 high = float2(before.z, before.w);
      MLX_MTL_PRAGMA_UNROLL
      for (int block = 0; block < TILE_BLOCKS; block++) {
        const float4 v = held[i * TILE_BLOCKS + block];
        low = multiply_add(weights[block], float2(v.x, v.y), low);
        high = multiply_add(weights[block], float2(v.z, v.w), high);
      }
      output[heads * VALUE_QUADS + i] = float4(low.x, low.y, high.x, high.y);
    }
  }
}

MLX_MTL_PRAGMA_UNROLL
for (int heads = 0; heads < HEAD_BLOCKS; heads++) {
  const float sum = row_sum(sums[heads]);
  const int head = heads * SIDE + cell.row;
  const int target = index * query_heads + first_head + head;
  if (head < head_count) {
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VALUE_QUADS; i++) {
      const int quad = first_quad + i * LANES_PER_ROW + cell.column / 2;
      const float4 total = output[heads * VALUE_QUADS + i] / sum;
      for (int j = 0; j < 4; j++) {
        attended[target * VALUE_SIZE + 4 * quad + j] = static_cast<OutT>(total[j]);
      }
    }
    if (simd_index == 0 && cell.column == 0) {
      log_sums[target] = tops[heads] + metal::log2(sum);
    }
  }
}
