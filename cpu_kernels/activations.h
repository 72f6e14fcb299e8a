// Activations rounded to bytes, to be multiplied with quantised weights. A row is a series of RoundedBlocks.
#pragma once

#include "weights.h"

struct RoundedBlock {
  uint32_t quads[kBlockQuads];  // In the order of the weights' quads.
  float scale;
  // For centred weights, what their middle code takes from this block's product. For others, the sum of the
  // group's activations in its last block, where it meets the bias, and 0 in the blocks before.
  union {
    float sum;
    int32_t offsets[2];  // For centred weights in two parts, what the middle code takes from each one's product.
    float sums[2];       // For others in two parts, the sum of each one's activations.
  };
};

// An odd number of cache lines, so that neighbouring rows fall into different cache sets.
inline long rounded_row_bytes(const Format& format) {
  return (ceil_div(format.inputs / kBlockInputs * sizeof(RoundedBlock), kCacheLineBytes) | 1) *
         kCacheLineBytes;
}

// Compared as integers, so that a NaN wins and reaches the output through the scale.
INLINE float largest_magnitude(const float* x, long count) {
  constexpr float kFloor = 1e-30f;  // Keeps the reciprocal finite.
  Ints largest = Ints(splat(kFloor));
  for (long i = 0; i < count; i += kLanes) largest = larger(largest, load<Ints>(x + i) & INT32_MAX);
  const int32_t bits = fold<Fold::kMax>(largest);
  return load<float>(&bits);
}

// Inputs i and i + 8 of each half of a block are neighbours in a quad. Bounding their sum as well as each of
// them makes the scale little coarser, and lets x86 multiply 8-bit codes as bytes.
INLINE float largest_with_pairs(const float* x) {
  typedef float Quarter __attribute__((vector_size(kBlockQuads * sizeof(float))));
  Quarter q[4];
  memcpy(q, x, sizeof q);
  const Quarter extended[] = {q[0], q[1], q[2], q[3], q[0] + q[1], q[2] + q[3]};
  return largest_magnitude(reinterpret_cast<const float*>(extended), 6 * kBlockQuads);
}

// Returns the sum of the codes.
INLINE int32_t round_block(const float* x, RoundedBlock& block) {
  typedef uint32_t Quarter __attribute__((vector_size(kBlockQuads * sizeof(uint32_t))));
  const float factor = 1 / block.scale;
  Ints codes[kBlockInputs / kLanes], sums = {};
  UNROLLED for (int v = 0; v < kBlockInputs / kLanes; v++)
    sums += codes[v] = nearest(load<Floats>(x + v * kLanes) * factor);
  Quarter q[4];
  memcpy(q, codes, sizeof q);
  q[0] = (q[0] & 0xff) | (q[1] & 0xff) << 8 | (q[2] & 0xff) << 16 | q[3] << 24;
  memcpy(block.quads, &q[0], sizeof(Quarter));
  return fold<Fold::kSum>(sums);
}

template <bool BoundsPairs>
void round_row(const Format& format, int code_offset, const float* x, RoundedBlock* row) {
  const long blocks = format.inputs / kBlockInputs, last_in_group = format.group_size / kBlockInputs - 1;
  for (long block = 0; block < blocks; block++) {
    const float* from = x + block * kBlockInputs;
    row[block].scale = (BoundsPairs ? largest_with_pairs(from) : largest_magnitude(from, kBlockInputs)) / INT8_MAX;
  }
  const float centre = code_offset - format.middle_code();
  float group_sum = 0;
  for (long block = 0; block < blocks; block++) {
    const float sum = round_block(x + block * kBlockInputs, row[block]) * row[block].scale;
    const bool ends_group = (block & last_in_group) == last_in_group;
    group_sum += sum;
    row[block].sum = !format.has_biases() ? centre * sum : ends_group ? group_sum : 0;
    if (ends_group) group_sum = 0;
  }
}

// For blocks of two parts, whose quads are four neighbouring inputs.
inline void round_halves(const Format& format, const float* x, RoundedBlock* row) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr long kHalf = kBlockInputs / 2;
  const long blocks = format.inputs / kBlockInputs;
  const bool has_biases = format.has_biases();
  const int32_t middle = int32_t(format.middle_code());
  for (long block = 0; block < blocks; block++)
    row[block].scale = largest_magnitude(x + block * kBlockInputs, kBlockInputs) / INT8_MAX;
  for (RoundedBlock* block = row; block < row + blocks; block++, x += kBlockInputs) {
    const float scale = block->scale, factor = 1 / scale;
    UNROLLED for (int half = 0; half < 2; half++) {
      Ints sums = {};
      for (long i = half * kHalf; i < (half + 1) * kHalf; i += kLanes) {
        const Ints codes = nearest(load<Floats>(x + i) * factor);
        store(reinterpret_cast<int8_t*>(block->quads) + i, __builtin_convertvector(codes, Bytes));
        sums += codes;
      }
      if (has_biases)
        block->sums[half] = fold<Fold::kSum>(sums) * scale;
      else
        block->offsets[half] = -middle * fold<Fold::kSum>(sums);
    }
  }
}
