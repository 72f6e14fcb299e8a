// The activation of gates and ups. A thread serves one element.
//
//   gate_up    T  [rows, gate then up, width] if IS_JOINED, and else only the gates
//   ups        T  [rows, width], unless IS_JOINED
//   activated  T  [rows, width]

#include "activation.h"

// ---- kernel body ----

const ulong element = ulong(thread_position_in_grid.x);
const ulong row_start = ulong(thread_position_in_grid.y) * ulong(width);

const float gate = static_cast<float>(gate_up[(IS_JOINED ? 2 * row_start : row_start) + element]);
const float up =
    static_cast<float>(IS_JOINED ? gate_up[2 * row_start + ulong(width) + element] : ups[row_start + element]);
activated[row_start + element] = static_cast<T>(activate(gate, up, rule));
