// Activations rounded to integers, to be multiplied with quantised weights.
//
//   row   a code for each input | a float scale for each block | a float sum for each group
//
// Bytes have a scale for each block, and lie in quads like the weights. 16-bit codes are fine enough to share
// one scale, the first, across the row, and their sums are left unscaled. A block of them is eight words to
// meet the even bytes of the quads, then eight for the odd bytes. A group's sum meets its affine bias.
#pragma once

#include "weights.h"

struct ActivationLayout {
  long scales_offset, sums_offset, row_bytes;

  ActivationLayout(const Format& format, int inputs_per_lane)
      : scales_offset(format.inputs * 4 / inputs_per_lane),
        sums_offset(scales_offset + format.inputs / kBlockInputs * sizeof(float)),
        // An odd number of cache lines, so that a tile's rows fall into different cache sets.
        row_bytes((ceil_div(sums_offset + format.groups() * sizeof(float), kCacheLineBytes) | 1) *
                  kCacheLineBytes) {}
};

// Compared as integers, so that a NaN wins and reaches the output through the scale.
INLINE float largest_magnitude(const float* x, long count) {
  constexpr float kFloor = 1e-30f;  // Keeps the reciprocal finite.
  Ints largest = Ints(splat(kFloor));
  for (long i = 0; i < count; i += kLanes) largest = larger(largest, load<Ints>(x + i) & INT32_MAX);
  const int32_t bits = fold<Fold::kMax>(largest);
  return load<float>(&bits);
}

// Returns the codes summed lane by lane.
template <int InputsPerLane>
INLINE Ints round_block(const float* x, float factor, uint8_t* to) {
  typedef uint32_t Quarter __attribute__((vector_size(kBlockQuads * sizeof(uint32_t))));
  Ints codes[kBlockInputs / kLanes], sums = {};
  UNROLLED for (int v = 0; v < kBlockInputs / kLanes; v++)
    sums += codes[v] = nearest(load<Floats>(x + v * kLanes) * factor);
  Quarter q[4];
  memcpy(q, codes, sizeof q);
  if (InputsPerLane == 4) {
    q[0] = (q[0] & 0xff) | (q[1] & 0xff) << 8 | (q[2] & 0xff) << 16 | q[3] << 24;
  } else {
    q[0] = (q[0] & 0xffff) | q[2] << 16;
    q[1] = (q[1] & 0xffff) | q[3] << 16;
    memcpy(to + sizeof(Quarter), &q[1], sizeof(Quarter));
  }
  memcpy(to, &q[0], sizeof(Quarter));
  return sums;
}

template <int InputsPerLane>
void round_row(const Format& format, const float* x, uint8_t* row) {
  const ActivationLayout layout(format, InputsPerLane);
  float* scales = reinterpret_cast<float*>(row + layout.scales_offset);
  float* sums = reinterpret_cast<float*>(row + layout.sums_offset);
  const long groups = format.groups(), group_blocks = format.group_size / kBlockInputs;
  constexpr bool kScalePerBlock = InputsPerLane == 4;
  if (kScalePerBlock)
    for (long block = 0; block < groups * group_blocks; block++)
      scales[block] = largest_magnitude(x + block * kBlockInputs, kBlockInputs) / INT8_MAX;
  else
    scales[0] = largest_magnitude(x, format.inputs) / INT16_MAX;
  for (long group = 0, block = 0; group < groups; group++) {
    Floats sum = {};
    for (; block < (group + 1) * group_blocks;
         block++, x += kBlockInputs, row += kBlockInputs * 4 / InputsPerLane) {
      const float scale = scales[kScalePerBlock ? block : 0];
      sum += to_floats(round_block<InputsPerLane>(x, 1 / scale, row)) * (kScalePerBlock ? scale : 1);
    }
    sums[group] = fold<Fold::kSum>(sum);
  }
}
