// The recurrent layer of Qwen's hybrid models: a short convolution, the gated delta rule, and a gated norm.
//
//   row of `mixed`  queries | keys | values | output gates | a beta for each value head | an alpha for each
//   state           value head | value head | ... | the last rows of queries, keys and values, oldest first
//   value head      strip | strip | ...            one for every 32 values
//   strip           [key_size][32]
//
// A strip depends on no other, so it stays in the first-level cache while a whole span goes through it.
#pragma once

#include "rowwise.h"

constexpr int kDeltaVectors = kDeltaStripValues / kLanes;

// What the rule needs of a row: its convolved channels, then each head's decay, then each head's rate.
inline long prepared_floats(const DeltaShape& shape) { return shape.channels() + 2 * shape.value_heads; }

struct DeltaSpan {
  long first_row, count;
  long drafts;  // These rows follow the `count` that advance the state.
  bool is_new;  // Then its state is not read.
  float* state;
};

// The convolution's input at `index`, counted from the span's first row. Null stands for zeros.
inline const float* history_row(const DeltaArgs& args, const DeltaSpan& span, long index) {
  const DeltaShape& shape = args.shape;
  if (index >= 0) return args.mixed + (span.first_row + index) * shape.mixed_width();
  if (span.is_new) return nullptr;
  return span.state + shape.value_heads * shape.head_floats() + (shape.taps - 1 + index) * shape.channels();
}

inline void to_length(float* head, long size, float length) {
  constexpr float kEps = 1e-6f;
  Floats squares = {};
  for (long i = 0; i < size; i += kLanes) {
    const Floats some = load_some(head + i, size - i);
    squares = multiply_add(some, some, squares);
  }
  const float factor = length / sqrtf(fold<Fold::kSum>(squares) + kEps);
  for (long i = 0; i < size; i += kLanes) store_some(head + i, load_some(head + i, size - i) * factor, size - i);
}

inline void prepare_delta_row(const DeltaArgs& args, const DeltaSpan& span, long index, float* to) {
  // A smaller decay changes nothing, and would fill the state with subnormal numbers, which are slow.
  constexpr float kLowestLogDecay = -40.0f;
  const DeltaShape& shape = args.shape;
  const long channels = shape.channels();
  const float* inputs[kMostTaps];
  for (long tap = 0; tap < shape.taps; tap++) inputs[tap] = history_row(args, span, index + tap + 1 - shape.taps);
  for (long i = 0; i < channels; i += kLanes) {
    const long left = channels - i;
    Floats sum = {};
    for (long tap = 0; tap < shape.taps; tap++)
      if (inputs[tap])
        sum = multiply_add(load_some(inputs[tap] + i, left), load_some(args.taps + tap * channels + i, left), sum);
    store_some(to + i, silu(sum), left);
  }
  for (long head = 0; head < 2 * shape.key_heads; head++)
    to_length(to + head * shape.key_size, shape.key_size, head < shape.key_heads ? 1 / sqrtf(shape.key_size) : 1);

  const float *betas = inputs[shape.taps - 1] + channels + shape.values(), *alphas = betas + shape.value_heads;
  for (long head = 0; head < shape.value_heads; head++) {
    const float alpha = alphas[head] + args.step_bias[head];
    const float log_decay = args.log_decay[head] * (larger(0.0f, alpha) + log1pf(expf(-fabsf(alpha))));
    to[channels + head] = log_decay < kLowestLogDecay ? 0 : expf(log_decay);
    to[channels + shape.value_heads + head] = 1 / (1 + expf(-betas[head]));
  }
}

// One pass over the strip for each token: it learns the token, answers its query, and recalls what the next
// token's key finds. The sums are the same wherever a span begins, so chunks do not change the result.
inline void run_strip(const DeltaArgs& args, const DeltaSpan& span, const float* prepared, long head,
                      long first_value, float* strip) {
  const DeltaShape& shape = args.shape;
  const long size = shape.key_size, stride = prepared_floats(shape);
  const long query_at = head / (shape.value_heads / shape.key_heads) * size;
  const long key_at = query_at + shape.key_heads * size, value_at = head * shape.value_size + first_value;
  const long width_bytes = smaller(kDeltaStripValues, shape.value_size - first_value) * sizeof(float);

  Floats recalled[kDeltaVectors] = {};
  for (long k = 0; k < size; k++)
    UNROLLED for (int v = 0; v < kDeltaVectors; v++)
      recalled[v] = multiply_add(load<Floats>(strip + k * kDeltaStripValues + v * kLanes),
                                 splat(prepared[key_at + k]), recalled[v]);

  for (long token = 0; token < span.count; token++) {
    const float *row = prepared + token * stride, *next = token + 1 < span.count ? row + stride : row;
    const float decay = row[shape.channels() + head], rate = row[shape.channels() + shape.value_heads + head];
    float lanes[kDeltaStripValues] = {};
    memcpy(lanes, row + 2 * shape.key_heads * size + value_at, width_bytes);
    Floats change[kDeltaVectors], answer[kDeltaVectors] = {};
    UNROLLED for (int v = 0; v < kDeltaVectors; v++) {
      change[v] = (load<Floats>(lanes + v * kLanes) - recalled[v] * decay) * rate;
      recalled[v] = Floats{};
    }
    for (long k = 0; k < size; k++) {
      const Floats key = splat(row[key_at + k]), query = splat(row[query_at + k]);
      const Floats next_key = splat(next[key_at + k]);
      UNROLLED for (int v = 0; v < kDeltaVectors; v++) {
        float* at = strip + k * kDeltaStripValues + v * kLanes;
        const Floats held = multiply_add(key, change[v], load<Floats>(at) * decay);
        store(at, held);
        answer[v] = multiply_add(held, query, answer[v]);
        recalled[v] = multiply_add(held, next_key, recalled[v]);
      }
    }
    UNROLLED for (int v = 0; v < kDeltaVectors; v++) store(lanes + v * kLanes, answer[v]);
    memcpy(args.out + (span.first_row + token) * shape.values() + value_at, lanes, width_bytes);
  }
}

inline void run_head(const DeltaArgs& args, const DeltaSpan& span, const float* prepared, long head) {
  const DeltaShape& shape = args.shape;
  const long size = shape.value_size;
  float* state = span.state + head * shape.head_floats();
  if (span.is_new) memset(state, 0, shape.head_floats() * sizeof(float));
  const DeltaSpan drafts = {span.first_row + span.count, span.drafts};
  std::vector<float> copy;
  for (long first = 0; first < size; first += kDeltaStripValues) {
    float* strip = state + first * shape.key_size;
    run_strip(args, span, prepared, head, first, strip);
    if (!drafts.count) continue;
    copy.assign(strip, strip + shape.key_size * kDeltaStripValues);
    run_strip(args, drafts, prepared + span.count * prepared_floats(shape), head, first, copy.data());
  }
  for (long row = span.first_row; row < drafts.first_row + drafts.count; row++) {
    float* out = args.out + row * shape.values() + head * size;
    const float* gate = args.mixed + row * shape.mixed_width() + shape.channels() + head * size;
    normalize_row(out, args.norm, args.eps, size, out);
    for (long i = 0; i < size; i += kLanes)
      store_some(out + i, load_some(out + i, size - i) * silu(load_some(gate + i, size - i)), size - i);
  }
}

// Oldest first, so that a row is moved before it is overwritten.
inline void keep_last_rows(const DeltaArgs& args, const DeltaSpan& span) {
  const DeltaShape& shape = args.shape;
  float* to = span.state + shape.value_heads * shape.head_floats();
  for (long index = span.count + 1 - shape.taps; index < span.count; index++, to += shape.channels()) {
    const float* from = history_row(args, span, index);
    from ? memcpy(to, from, shape.channels() * sizeof(float)) : memset(to, 0, shape.channels() * sizeof(float));
  }
}

void gated_delta(Workspace& workspace, const DeltaArgs& args) {
  const DeltaShape& shape = args.shape;
  std::vector<DeltaSpan> spans;
  std::vector<long> span_of_row;
  for (long index = 0; index < args.span_count; index++) {
    const StateSpan& span = args.spans[index];
    spans.push_back({long(span_of_row.size()), span.count - span.drafts, span.drafts, span.start == 0,
                     args.states + span.slot * shape.state_floats()});
    span_of_row.insert(span_of_row.end(), span.count, index);
  }
  const long rows = span_of_row.size(), stride = prepared_floats(shape), tasks = shape.value_heads + 1;
  float* prepared = reinterpret_cast<float*>(workspace.scratch(rows * stride * sizeof(float)));
  for_each_row(workspace, rows, stride, [&](long row) {
    const DeltaSpan& span = spans[span_of_row[row]];
    prepare_delta_row(args, span, row - span.first_row, prepared + row * stride);
  });
  // The longest spans come last in a step, and go first here.
  workspace.pool.run(args.span_count * tasks, [&](long task, int) {
    const DeltaSpan& span = spans[args.span_count - 1 - task / tasks];
    if (task % tasks == shape.value_heads) return keep_last_rows(args, span);
    run_head(args, span, prepared + span.first_row * stride, task % tasks);
  });
}
