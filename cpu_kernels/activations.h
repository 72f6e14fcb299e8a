// Activations rounded to integers, to be multiplied with quantised weights.
//
//   row   a code for each input | a float scale for each block | a float sum for each group
//
// Bytes have a scale for each block of 32. 16-bit codes are fine enough to share one scale, the first, across
// the row; their sums are left unscaled, and each quad is in the order 0 2 1 3, as that of the weights is once
// it is split into even and odd bytes. A group's sum is what its affine bias multiplies.
#pragma once

#include "weights.h"

struct ActivationLayout {
  long scales_offset, sums_offset, row_bytes;

  ActivationLayout(const Format& format, int inputs_per_lane)
      : scales_offset(format.inputs * 4 / inputs_per_lane),
        sums_offset(scales_offset + format.inputs / kBlockInputs * sizeof(float)),
        // An odd number of cache lines, so that a tile's rows fall into different cache sets.
        row_bytes((ceil_div(sums_offset + format.groups() * sizeof(float), kCacheLineBytes) | 1) * kCacheLineBytes) {}
};

// Compared as integers, so that a NaN wins and reaches the output through the scale.
INLINE float largest_magnitude(const float* x, long count) {
  constexpr float kFloor = 1e-30f;  // Keeps the reciprocal finite.
  Ints largest = Ints(splat(kFloor));
  for (long i = 0; i < count; i += kLanes) largest = larger(largest, load<Ints>(x + i) & INT32_MAX);
  const int32_t bits = fold<Fold::kMax>(largest);
  return load<float>(&bits);
}

// Returns the sum of the codes.
template <class Code>
INLINE int32_t round_block(const float* x, float factor, uint8_t* to) {
  int32_t wide[kBlockInputs];
  Ints sums = {};
  UNROLLED for (long i = 0; i < kBlockInputs; i += kLanes) {
    const Ints codes = nearest(load<Floats>(x + i) * factor) << 16 >> 16;
    store(wide + i, codes);
    sums += codes;
  }
  Code narrow[kBlockInputs];
  for (long i = 0; i < kBlockInputs; i += 4) {
    constexpr bool kSplit = sizeof(Code) == 2;
    narrow[i] = Code(wide[i]);
    narrow[i + 1] = Code(wide[i + (kSplit ? 2 : 1)]);
    narrow[i + 2] = Code(wide[i + (kSplit ? 1 : 2)]);
    narrow[i + 3] = Code(wide[i + 3]);
  }
  memcpy(to, narrow, sizeof narrow);
  return fold<Fold::kSum>(sums);
}

template <int InputsPerLane>
void round_row(const Format& format, const float* x, uint8_t* row) {
  const ActivationLayout layout(format, InputsPerLane);
  float* scales = reinterpret_cast<float*>(row + layout.scales_offset);
  float* sums = reinterpret_cast<float*>(row + layout.sums_offset);
  if (InputsPerLane == 2) *scales = largest_magnitude(x, format.inputs) / INT16_MAX;
  const long groups = format.groups(), group_blocks = format.group_size / kBlockInputs;
  for (long group = 0, block = 0; group < groups; group++) {
    float sum = 0;
    for (; block < (group + 1) * group_blocks; block++, x += kBlockInputs) {
      if (InputsPerLane == 2) {
        sum += round_block<int16_t>(x, 1 / *scales, row + 2 * block * kBlockInputs);
      } else {
        scales[block] = largest_magnitude(x, kBlockInputs) / INT8_MAX;
        sum += scales[block] * round_block<int8_t>(x, 1 / scales[block], row + block * kBlockInputs);
      }
    }
    sums[group] = sum;
  }
}
