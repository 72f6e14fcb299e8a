// The `count` highest scores of each chunk of a row, in order. A second dispatch ranks what the first found.
//
// A simdgroup serves one chunk, which is 32 segments. Lane i remembers the best that is left of segment i,
// so each turn scans only the segment that won it.
//
//   scores  any    [rows, columns]
//   labels  int    [rows, columns]: each column's token if LABELLED, which is otherwise the column itself
//   best    float  [rows, chunks, count]: a chunk with fewer columns fills up with NaN, which ranks last
//   tokens  int    [rows, chunks, count]

#include "ranking.h"

// ---- kernel body ----

const int lane = int(thread_index_in_simdgroup);
const int chunk = int(threadgroup_position_in_grid.x);
const int row = int(threadgroup_position_in_grid.y);
const int chunks = int(threadgroups_per_grid.x);
const int columns = scores_shape[1];
const int segment_size = (columns + chunks * LANES - 1) / (chunks * LANES);
const int chunk_start = chunk * LANES * segment_size;
const ulong row_start = ulong(row) * ulong(columns);

Ranked mine = above_all();
for (int segment = 0; segment < LANES; segment++) {
  const int first = chunk_start + segment * segment_size;
  const int end = min(first + segment_size, columns);
  const Ranked leader = best_after(above_all(), scores + row_start, first, end, lane);
  if (lane == segment) {
    mine = leader;
  }
}

for (int turn = 0; turn < count; turn++) {
  const Ranked winner = best_of_lanes(mine);
  float score = as_type<float>(0x7fc00000u);
  int token = 0;
  // All lanes agree on the winner, so they all take this branch or none does.
  if (winner.key != 0u) {
    const ulong column = row_start + ulong(winner.index);
    score = static_cast<float>(scores[column]);
    token = LABELLED ? static_cast<int>(labels[column]) : winner.index;
    const int segment = (winner.index - chunk_start) / segment_size;
    const int first = chunk_start + segment * segment_size;
    const int end = min(first + segment_size, columns);
    const Ranked successor = best_after(winner, scores + row_start, first, end, lane);
    if (lane == segment) {
      mine = successor;
    }
  }
  if (lane == 0) {
    best[(row * chunks + chunk) * count + turn] = score;
    tokens[(row * chunks + chunk) * count + turn] = token;
  }
}
