// What the two decode kernels share: partitions, 16-token tiles and the online softmax.
//
//   queries     any    [rows, query heads, head size]
//   pool        PoolT  [slots, K heads then V heads, head size]    slot = page * page_tokens + offset
//   unstored    PoolT  more slots, which hold the drafts of a round
//   tables      int    the pages of every row, end to end
//   partitions  int    [partitions, 4]: row, where its pages start in tables, first position, end position.
//                      With -1 for the pages, the positions are slots of `unstored`.
//   attended    OutT   [partitions, query heads, value size]       normalised within the partition
//   log_sums    float  [partitions, query heads]                   log2 of the softmax's denominator
//
// Memory is read in quads, which are vectors of four elements. In an int8 pool, PoolT is uint: a word holds
// the codes of a quad, and each head ends in one more word, its float scale.

#include "matrices.h"

// No page is smaller, so a tile never straddles two.
static constant constexpr int TILE_TOKENS = 16;
static constant constexpr int TILE_BLOCKS = TILE_TOKENS / SIDE;
static constant constexpr int LANES_PER_ROW = 4;
static constant constexpr int PARTITION_FIELDS = 4;

METAL_FUNC float row_max(float x) {
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return max(x, simd_shuffle_xor(x, ushort(8)));
}

METAL_FUNC float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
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

METAL_FUNC void mask_tile(thread float2* scores, int first_token, int last_token, Cell cell) {
  MLX_MTL_PRAGMA_UNROLL
  for (int block = 0; block < TILE_BLOCKS; block++) {
    const int token = block * SIDE + cell.column;
    if (token < first_token || token > last_token) {
      scores[block].x = Limits<float>::finite_min;
    }
    if (token + 1 < first_token || token + 1 > last_token) {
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

struct Partition {
  int row;
  int table_start;
  int first_position;
  int end_position;
  // A window may begin inside a tile.
  int first_tile;
};

METAL_FUNC Partition read_partition(const device int* fields) {
  Partition partition;
  partition.row = fields[0];
  partition.table_start = fields[1];
  partition.first_position = fields[2];
  partition.end_position = fields[3];
  partition.first_tile =
      partition.first_position - (partition.table_start < 0 ? 0 : partition.first_position % TILE_TOKENS);
  return partition;
}

// The first slot of a tile.
template <typename T>
METAL_FUNC const device T* find_tile(
    Partition partition,
    int tile,
    const device T* pool,
    const device T* unstored,
    const device int* tables,
    int page_tokens,
    int slot_size) {
  if (partition.table_start < 0) {
    return unstored + tile * slot_size;
  }
  const int slot = tables[partition.table_start + tile / page_tokens] * page_tokens + tile % page_tokens;
  return pool + ulong(slot) * ulong(slot_size);
}
