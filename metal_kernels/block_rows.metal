// Decodes chosen rows of GGUF's blocks, as an embedding needs. A thread serves one part.
//
// block_reader.h draws the weights.
//
//   tokens  any whole number  [rows]
//   out     T                 [rows, inputs]

#include "block_reader.h"

// ---- kernel body ----

const int part = int(thread_position_in_grid.x);
const ulong row = ulong(thread_position_in_grid.y);
const int row_units = weight_shape[1] / int(sizeof(Unit));
const int inputs = row_units / BLOCK_UNITS * BLOCK_INPUTS;
const device Unit* units = reinterpret_cast<const device Unit*>(weight) + ulong(tokens[row]) * ulong(row_units);

float4 weights[PART_QUADS];
decode_part<TYPE, BLOCK_INPUTS, BLOCK_UNITS>(units, part, codebook, weights);
for (int i = 0; i < PART; i++) {
  out[row * ulong(inputs) + ulong(part * PART + i)] = static_cast<T>(weights[i / 4][i % 4]);
}
