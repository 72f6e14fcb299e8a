// Many rows times GGUF's blocks. A threadgroup serves a tile of TILE_ROWS by TILE_OUTPUTS, and decodes its weights
// STEP inputs at a time, so no decoded matrix is ever in memory. Each simdgroup multiplies a quarter of the tile.
//
// The buffers are those of block_product.metal. Gathered rows are sorted by expert, and a tile takes one pass for
// each expert that it meets.

#include "block_reader.h"
#include "matrices.h"

static constant constexpr int TILE_ROWS = 32;
static constant constexpr int TILE_OUTPUTS = 64;
static constant constexpr int STEP = 2 * PART;
static constant constexpr int ROW_BLOCKS = TILE_ROWS / 2 / SIDE;
static constant constexpr int OUTPUT_BLOCKS = TILE_OUTPUTS / 2 / SIDE;

// ---- kernel body ----

threadgroup float tile_x[TILE_ROWS * STEP];
threadgroup float tile_weights[STEP * TILE_OUTPUTS];

const int simd_index = int(simdgroup_index_in_threadgroup);
const int index = simd_index * LANES + int(thread_index_in_simdgroup);
const Cell cell = cell_of(index % LANES);
const int rows = IS_GATHERED ? experts_shape[0] : x_shape[0];
const int inputs = x_shape[1];
const int outputs = weight_shape[IS_GATHERED ? 1 : 0];
const int first_output = int(threadgroup_position_in_grid.x) * TILE_OUTPUTS;
const int first_row = int(threadgroup_position_in_grid.y) * TILE_ROWS;
const int end_row = min(first_row + TILE_ROWS, rows);
const int own_row = simd_index / 2 * ROW_BLOCKS * SIDE + cell.row;
const int own_output = simd_index % 2 * OUTPUT_BLOCKS * SIDE + cell.column;

// A thread loads a quarter of a row's step, and decodes half of an output's. The last of each stands in for any more.
const int loaded_row = min(first_row + index / 4, rows - 1);
const auto own_x = x + ulong(IS_GATHERED ? int(sources[loaded_row]) : loaded_row) * ulong(inputs) + index % 4 * SIDE;
const int decoded_output = min(first_output + index % TILE_OUTPUTS, outputs - 1);
const int decoded_part = index / TILE_OUTPUTS;

for (int start = first_row, end = first_row; start < end_row; start = end) {
  while (end < end_row && (!IS_GATHERED || experts[end] == experts[start])) {
    end++;
  }
  const ulong weight_row = (IS_GATHERED ? ulong(experts[start]) * ulong(outputs) : 0ul) + ulong(decoded_output);
  const device Unit* units =
      reinterpret_cast<const device Unit*>(weight) + weight_row * ulong(inputs / BLOCK_INPUTS * BLOCK_UNITS);
  float2 totals[ROW_BLOCKS * OUTPUT_BLOCKS] = {};
  for (int input = 0; input < inputs; input += STEP) {
    float4 weights[PART_QUADS];
    decode_part<TYPE, BLOCK_INPUTS, BLOCK_UNITS>(units, input / PART + decoded_part, codebook, weights);
    threadgroup_barrier(mem_flags::mem_threadgroup); // The step before is multiplied.
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < PART; i++) {
      tile_weights[(decoded_part * PART + i) * TILE_OUTPUTS + index % TILE_OUTPUTS] = weights[i / 4][i % 4];
    }
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < SIDE; i++) {
      tile_x[index * SIDE + i] = static_cast<float>(own_x[input + i]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup); // This step is shared.

    MLX_MTL_PRAGMA_UNROLL
    for (int k = 0; k < STEP; k += SIDE) {
      MLX_MTL_PRAGMA_UNROLL
      for (int entry = 0; entry < ROW_BLOCKS * OUTPUT_BLOCKS; entry++) {
        const int left = (own_row + entry / OUTPUT_BLOCKS * SIDE) * STEP + k + cell.column;
        const int right = (k + cell.row) * TILE_OUTPUTS + own_output + entry % OUTPUT_BLOCKS * SIDE;
        totals[entry] = multiply_add(
            float2(tile_x[left], tile_x[left + 1]), float2(tile_weights[right], tile_weights[right + 1]),
            totals[entry]);
      }
    }
  }
  MLX_MTL_PRAGMA_UNROLL
  for (int entry = 0; entry < 2 * ROW_BLOCKS * OUTPUT_BLOCKS; entry++) {
    const int row = first_row + own_row + entry / 2 / OUTPUT_BLOCKS * SIDE;
    const int output = first_output + own_output + entry / 2 % OUTPUT_BLOCKS * SIDE + entry % 2;
    if (row >= start && row < end && output < outputs) {
      out[ulong(row) * ulong(outputs) + ulong(output)] = static_cast<T>(totals[entry / 2][entry % 2]);
    }
  }
}
