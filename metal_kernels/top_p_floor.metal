// The lowest weight that top-p keeps, with no sort. A threadgroup serves one row.
//
// Floats that are not negative rank as their bits do. So the answer is found four bits at a time, from the
// highest: each pass sums the weights by their next digit, and takes the lowest digit whose betters still weigh
// less than the share.
//
//   weights  float  [rows, columns], from 0 to 1
//   shares   float  [rows, 1]
//   floors   float  [rows, 1]

#include <metal_simdgroup>

static constant constexpr int LANES = 32;
static constant constexpr int THREADS = 256;
static constant constexpr int DIGIT_BITS = 4;
static constant constexpr int DIGITS = 1 << DIGIT_BITS;

// ---- kernel body ----

threadgroup float partials[THREADS / LANES * DIGITS];

const int index = int(thread_position_in_grid.x);
const int row = int(thread_position_in_grid.y);
const int columns = weights_shape[1];

uint found = 0u;
uint known_mask = 0u;
float above = 0.0f;
float wanted = 0.0f;
for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
  float masses[DIGITS] = {};
  for (int column = index; column < columns; column += THREADS) {
    const float weight = weights[ulong(row) * ulong(columns) + ulong(column)];
    const uint bits = as_type<uint>(weight);
    if ((bits & known_mask) == found) {
      // An index that varies would move the array out of the registers.
      for (int digit = 0; digit < DIGITS; digit++) {
        masses[digit] += int((bits >> shift) % DIGITS) == digit ? weight : 0.0f;
      }
    }
  }
  for (int digit = 0; digit < DIGITS; digit++) {
    const float mass = simd_sum(masses[digit]);
    if (index % LANES == 0) {
      partials[index / LANES * DIGITS + digit] = mass;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // Every simdgroup's sums are shared.

  float total = 0.0f;
  for (int digit = 0; digit < DIGITS; digit++) {
    masses[digit] = 0.0f;
    for (int simd = 0; simd < THREADS / LANES; simd++) {
      masses[digit] += partials[simd * DIGITS + digit];
    }
    total += masses[digit];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // The sums are done with.

  if (known_mask == 0u) {
    wanted = shares[row] * total;
  }
  int chosen = DIGITS - 1;
  for (int digit = DIGITS - 1; digit > 0; digit--) {
    if (chosen == digit && above + masses[digit] < wanted) {
      above += masses[digit];
      chosen--;
    }
  }
  found |= uint(chosen) << shift;
  known_mask |= uint(DIGITS - 1) << shift;
}

if (index == 0) {
  // A share of 0 finds nothing, and keeps the likeliest token.
  floors[row] = as_type<float>(min(found, as_type<uint>(1.0f)));
}
