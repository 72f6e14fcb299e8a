// All that happens to a token before the gated delta rule: the convolution and its silu, the lengths of
// queries and keys, and each value head's decay and rate.
//
// A simdgroup serves one head of one token: the query heads first, then the key heads, then the value heads.
// Those of a sequence's last token also write its next history.
//
//   mixed         T      [sequences, tokens, channels then gates then betas then alphas]
//   history       T      [sequences, TAPS - 1, channels], oldest first, and next_history likewise
//   convolution   float  [TAPS, channels]
//   queries, keys T      [sequences, tokens, KEY_HEADS, KEY_SIZE]
//   values        T      [sequences, tokens, VALUE_HEADS, VALUE_SIZE]
//   decays, rates float  [sequences, tokens, VALUE_HEADS]

#include <metal_simdgroup>
#include "sigmoid.h"

static constant constexpr int LANES = 32;
static constant constexpr float LENGTH_EPS = 1e-6f;

// ---- kernel body ----

constexpr int KEYS = KEY_HEADS * KEY_SIZE;
constexpr int VALUES = VALUE_HEADS * VALUE_SIZE;
constexpr int CHANNELS = 2 * KEYS + VALUES;
constexpr int WIDTH = CHANNELS + VALUES + 2 * VALUE_HEADS;
constexpr int PER_LANE = ((KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE) + LANES - 1) / LANES;

const int lane = int(thread_position_in_grid.x);
const int head = int(thread_position_in_grid.y);
const long row = long(thread_position_in_grid.z);
const long tokens = long(mixed_shape[1]);
const long token = row % tokens;
const long first_past = row / tokens * (TAPS - 1);
const int value_head = head - 2 * KEY_HEADS;
const int size = value_head < 0 ? KEY_SIZE : VALUE_SIZE;
const int first_channel = value_head < 0 ? head * KEY_SIZE : 2 * KEYS + value_head * VALUE_SIZE;

float convolved[PER_LANE];
float squares = 0.0f;
for (int i = 0; i < PER_LANE; i++) {
  const int channel = first_channel + i * LANES + lane;
  float sum = 0.0f;
  for (int tap = 0; tap < TAPS && channel < first_channel + size; tap++) {
    const long back = TAPS - 1 - tap;
    const T seen = back <= token ? mixed[(row - back) * WIDTH + channel]
                                 : history[(first_past + token + tap) * CHANNELS + channel];
    sum += static_cast<float>(seen) * convolution[tap * CHANNELS + channel];
    if (token + 1 == tokens && tap > 0) {
      next_history[(first_past + tap - 1) * CHANNELS + channel] = seen;
    }
  }
  convolved[i] = sum * logistic(sum);
  squares += convolved[i] * convolved[i];
}

const float length = metal::precise::sqrt(simd_sum(squares) + LENGTH_EPS);
for (int i = 0; i < PER_LANE && i * LANES + lane < size; i++) {
  const int channel = first_channel + i * LANES + lane;
  if (head < KEY_HEADS) {
    const float query = convolved[i] / (length * metal::precise::sqrt(float(KEY_SIZE)));
    queries[row * KEYS + channel] = static_cast<T>(query);
  } else if (value_head < 0) {
    keys[row * KEYS + channel - KEYS] = static_cast<T>(convolved[i] / length);
  } else {
    values[row * VALUES + channel - 2 * KEYS] = static_cast<T>(convolved[i]);
  }
}

if (value_head >= 0 && lane == 0) {
  const long beta_at = row * WIDTH + CHANNELS + VALUES + value_head;
  const float alpha = static_cast<float>(mixed[beta_at + VALUE_HEADS]) + step_bias[value_head];
  const float softplus = max(alpha, 0.0f) + metal::log(1.0f + metal::exp(-metal::fabs(alpha)));
  decays[row * VALUE_HEADS + value_head] = metal::exp(log_decay[value_head] * softplus);
  rates[row * VALUE_HEADS + value_head] = logistic(static_cast<float>(mixed[beta_at]));
}
