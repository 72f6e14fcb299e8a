// silu(gate) * up. A thread serves one element.
//
//   gate_up    T  [rows, gate then up, width]
//   activated  T  [rows, width]

#include "sigmoid.h"

// ---- kernel body ----

const ulong element = ulong(thread_position_in_grid.x);
const ulong row_start = ulong(thread_position_in_grid.y) * ulong(width);

const float gate = static_cast<float>(gate_up[2 * row_start + element]);
const float up = static_cast<float>(gate_up[2 * row_start + ulong(width) + element]);
activated[row_start + element] = static_cast<T>(gate * logistic(gate) * up);
