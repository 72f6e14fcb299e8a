// A few rows times GGUF's blocks. A simdgroup serves COLUMNS outputs for up to ROWS rows.
//
// Its lanes copy a chunk of each output's blocks side by side, so that every byte is loaded once and neighbouring
// lanes load neighbouring bytes. Each lane then decodes one part. block_reader.h draws the weights.
//
//   x                 T     [rows of x, inputs]
//   experts, sources  uint  [rows]: if IS_GATHERED, each row's expert and its row of x. ROWS is then 1.
//   out               T     [rows, outputs]

#include "block_reader.h"
#include "quads.h"

static constant constexpr int LANES = 32;
static constant constexpr int SIMDGROUPS = 2;
static constant constexpr int CHUNK = LANES * PART;

// ---- kernel body ----

constexpr int CHUNK_UNITS = CHUNK / BLOCK_INPUTS * BLOCK_UNITS;

threadgroup Unit staged[SIMDGROUPS * COLUMNS * CHUNK_UNITS];

const int lane = int(thread_index_in_simdgroup);
const int first_output = int(thread_position_in_grid.x) / LANES * COLUMNS;
const int pair = int(thread_position_in_grid.y);
const int rows = IS_GATHERED ? 1 : x_shape[0];
const int inputs = x_shape[1];
const int outputs = weight_shape[IS_GATHERED ? 1 : 0];
const int columns = min(outputs - first_output, int(COLUMNS));
const int row_units = inputs / BLOCK_INPUTS * BLOCK_UNITS;
const ulong first_row = (IS_GATHERED ? ulong(experts[pair]) * ulong(outputs) : 0ul) + ulong(first_output);
const device Unit* units = reinterpret_cast<const device Unit*>(weight) + first_row * ulong(row_units);
const auto own_x = x + (IS_GATHERED ? ulong(sources[pair]) * ulong(inputs) : 0ul);
threadgroup Unit* own = &staged[simdgroup_index_in_threadgroup * COLUMNS * CHUNK_UNITS];

float totals[ROWS * COLUMNS] = {};
for (int chunk = 0; chunk * CHUNK < inputs; chunk++) {
  const int count = min(row_units - chunk * CHUNK_UNITS, int(CHUNK_UNITS));
  for (int column = 0; column < columns; column++) {
    for (int i = lane; i < count; i += LANES) {
      own[column * CHUNK_UNITS + i] = units[column * row_units + chunk * CHUNK_UNITS + i];
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup); // The chunk is copied.

  const int input = chunk * CHUNK + lane * PART;
  if (input < inputs && columns > 0) {
    float4 weights[COLUMNS * PART_QUADS];
    MLX_MTL_PRAGMA_UNROLL
    for (int column = 0; column < COLUMNS; column++) {
      decode_part<TYPE, BLOCK_INPUTS, BLOCK_UNITS>(
          own + min(column, columns - 1) * CHUNK_UNITS, lane, codebook, weights + column * PART_QUADS);
    }
    MLX_MTL_PRAGMA_UNROLL
    for (int row = 0; row < ROWS; row++) {
      MLX_MTL_PRAGMA_UNROLL
      for (int i = 0; i < PART_QUADS; i++) {
        const float4 elements = read_quad(own_x + min(row, rows - 1) * inputs + input, i);
        MLX_MTL_PRAGMA_UNROLL
        for (int entry = 0; entry < 4 * COLUMNS; entry++) {
          totals[row * COLUMNS + entry / 4] += elements[entry % 4] * weights[entry / 4 * PART_QUADS + i][entry % 4];
        }
      }
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup); // The chunk is decoded.
}

MLX_MTL_PRAGMA_UNROLL
for (int entry = 0; entry < ROWS * COLUMNS; entry++) {
  const float total = simd_sum(totals[entry]);
  if (lane == 0 && entry / COLUMNS < rows && entry % COLUMNS < columns) {
    out[ulong(pair + entry / COLUMNS) * ulong(outputs) + ulong(first_output + entry % COLUMNS)] = static_cast<T>(total);
  }
}
