// Products of 8x8 matrices, whose cells a simdgroup's lanes hold between them.

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>

static constant constexpr int LANES = 32;
static constant constexpr int SIDE = 8;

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
