// A whole recurrent layer for one new token of each sequence: the convolution, the gated delta rule and the
// gated norm. A threadgroup serves one value head of one sequence, and each of its simdgroups some rows of
// that head's memory. It rounds to T where the separate kernels do, so both give the same tokens.
//
//   mixed         T      [sequences, 1, channels then gates then betas then alphas]
//   history       T      [sequences, TAPS - 1, channels], oldest first, and next_history likewise
//   memory        float  [sequences, VALUE_HEADS, VALUE_SIZE, KEY_SIZE], and next_memory likewise
//   convolution   float  [TAPS, channels]
//   gated         T      [sequences, VALUE_HEADS * VALUE_SIZE]

#include <metal_simdgroup>
#include "sigmoid.h"

static constant constexpr int LANES = 32;
static constant constexpr int THREADS = 256;
static constant constexpr float LENGTH_EPS = 1e-6f;

template <typename T>
METAL_FUNC float rounded(float x) {
  return static_cast<float>(static_cast<T>(x));
}

// The sum of the squares of `count` values, in every lane.
METAL_FUNC float sum_of_squares(const threadgroup float* values, int count, int lane) {
  float sum = 0.0f;
  for (int i = lane; i < count; i += LANES) {
    sum += values[i] * values[i];
  }
  return simd_sum(sum);
}

// ---- kernel body ----

constexpr int KEYS = KEY_HEADS * KEY_SIZE;
constexpr int VALUES = VALUE_HEADS * VALUE_SIZE;
constexpr int CHANNELS = 2 * KEYS + VALUES;
constexpr int GROUP = VALUE_HEADS / KEY_HEADS;
constexpr int PER_LANE = (KEY_SIZE + LANES - 1) / LANES;

threadgroup float convolved[2 * KEY_SIZE + VALUE_SIZE];  // The head's query, key and value.
threadgroup float answers[VALUE_SIZE];

const int index = int(thread_position_in_grid.x);
const int lane = int(thread_index_in_simdgroup);
const int head = int(thread_position_in_grid.y);
const long sequence = long(thread_position_in_grid.z);
const long row = sequence * (CHANNELS + VALUES + 2 * VALUE_HEADS);

for (int i = index; i < 2 * KEY_SIZE + VALUE_SIZE; i += THREADS) {
  const bool is_value = i >= 2 * KEY_SIZE;
  const int channel = is_value ? 2 * KEYS + head * VALUE_SIZE + i - 2 * KEY_SIZE
                               : i / KEY_SIZE * KEYS + head / GROUP * KEY_SIZE + i % KEY_SIZE;
  float sum = 0.0f;
  for (int tap = 0; tap < TAPS; tap++) {
    const long past = (sequence * (TAPS - 1) + tap) * CHANNELS + channel;
    const T seen = tap + 1 < TAPS ? history[past] : mixed[row + channel];
    sum += static_cast<float>(seen) * convolution[tap * CHANNELS + channel];
    // Value heads share a query and a key, whose history the first of them writes.
    if (tap > 0 && (is_value || head % GROUP == 0)) {
      next_history[past - CHANNELS] = seen;
    }
  }
  convolved[i] = sum * logistic(sum);
}
threadgroup_barrier(mem_flags::mem_threadgroup); // The convolution is shared.

const float query_length = metal::precise::sqrt(sum_of_squares(convolved, KEY_SIZE, lane) + LENGTH_EPS);
const float key_length = metal::precise::sqrt(sum_of_squares(convolved + KEY_SIZE, KEY_SIZE, lane) + LENGTH_EPS);
float query[PER_LANE] = {};
float key[PER_LANE] = {};
for (int i = 0; i < PER_LANE && i * LANES + lane < KEY_SIZE; i++) {
  query[i] = rounded<T>(convolved[i * LANES + lane] / (query_length * metal::precise::sqrt(float(KEY_SIZE))));
  key[i] = rounded<T>(convolved[KEY_SIZE + i * LANES + lane] / key_length);
}
const long beta_at = row + CHANNELS + VALUES + head;
const float alpha = static_cast<float>(mixed[beta_at + VALUE_HEADS]) + step_bias[head];
const float softplus = max(alpha, 0.0f) + metal::log(1.0f + metal::exp(-metal::fabs(alpha)));
const float decay = metal::exp(log_decay[head] * softplus);
const float rate = logistic(static_cast<float>(mixed[beta_at]));

for (int value = index / LANES; value < VALUE_SIZE; value += THREADS / LANES) {
  const long first = ((sequence * VALUE_HEADS + head) * VALUE_SIZE + value) * KEY_SIZE + lane;
  float held[PER_LANE] = {};
  float recalled = 0.0f;
  for (int i = 0; i < PER_LANE && i * LANES + lane < KEY_SIZE; i++) {
    held[i] = memory[first + i * LANES] * decay;
    recalled += held[i] * key[i];
  }
  const float change = (rounded<T>(convolved[2 * KEY_SIZE + value]) - simd_sum(recalled)) * rate;
  float answer = 0.0f;
  for (int i = 0; i < PER_LANE && i * LANES + lane < KEY_SIZE; i++) {
    held[i] += key[i] * change;
    next_memory[first + i * LANES] = held[i];
    answer += held[i] * query[i];
  }
  answer = simd_sum(answer);
  if (lane == 0) {
    answers[value] = rounded<T>(answer);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup); // The answers are shared.

const float gain = 1.0f / metal::precise::sqrt(sum_of_squares(answers, VALUE_SIZE, lane) / float(VALUE_SIZE) + eps);
for (int i = index; i < VALUE_SIZE; i += THREADS) {
  const float gate = static_cast<float>(mixed[row + CHANNELS + head * VALUE_SIZE + i]);
  gated[sequence * VALUES + head * VALUE_SIZE + i] =
      static_cast<T>(answers[i] * gain * norm[i] * gate * logistic(gate));
}
