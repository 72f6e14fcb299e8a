// A tile of queries against one segment of a KV head's context: scores, softmax and the sum of values.
#pragma once

#include "kv_cache.h"

constexpr long kSegmentTokens = 256;
constexpr long kSegmentStripes = kSegmentTokens / kStripeTokens;

// A softmax over some keys: head_size weighted sums of values, then these two.
enum PartialField { kLargestScore, kTotalWeight };

inline long partial_floats(const AttentionShape& shape) {
  return shape.head_size + kCacheLineBytes / sizeof(float);
}

struct Query {
  const float* vector;
  float* out;
  long visible_tokens;
};

// Low tiles are made wider, to keep enough independent sums in flight.
constexpr int tile_vectors(int height) { return height <= 3 ? 8 : kPanelVectors; }

// Steps of a tile between two calls to the lookahead. It divides a stripe and a head.
constexpr long steps_per_fetch(int height) { return height <= 3 ? 4 : kStripeTokens; }

// Where a segment lies. Entries past `count` repeat the last stripe, so that a wide tile can read them.
struct Stripes {
  const uint8_t* starts[kSegmentStripes];
  long count = 0;

  Stripes() = default;
  Stripes(const HeadCache& cache, long index, long context_tokens) {
    const long first_token = index * kSegmentTokens;
    count = smaller(kSegmentStripes, ceil_div(context_tokens - first_token, kStripeTokens));
    for (long i = 0; i < kSegmentStripes; i++)
      starts[i] = cache.stripe(first_token + smaller(i, count - 1) * kStripeTokens);
  }
};

// Fetches the next segment from memory as fast as this one is used, two stripes side by side. Left to the
// order in which tiles read it, a page is too scattered for the processor to fetch ahead.
class Lookahead {
 public:
  // The segment in use is read once by each of `tiles`.
  Lookahead(const Stripes& stripes, const AttentionShape& shape, long tiles)
      : pair_(stripes.starts),
        end_(pair_ + stripes.count),
        stripe_bytes_(shape.stripe_bytes()),
        step_cost_(2 * kCacheLineBytes * tiles) {}

  INLINE void note_use(long bytes) {
    for (credit_ += bytes; credit_ >= step_cost_ && pair_ < end_; credit_ -= step_cost_) step();
  }

  void finish() {
    while (pair_ < end_) step();
  }

 private:
  INLINE void step() {
    __builtin_prefetch(pair_[0] + offset_);
    __builtin_prefetch(pair_[1] + offset_);
    if ((offset_ += kCacheLineBytes) < stripe_bytes_) return;
    offset_ = 0;
    pair_ += 2;
  }

  const uint8_t *const *pair_, *const *end_;
  long stripe_bytes_, step_cost_, offset_ = 0, credit_ = 0;
};

// Multiplies by the K and the V of one segment, whose elements have this type.
template <class Type>
struct Segment {
  using Element = typename Type::Element;

  const Stripes& stripes;
  long head_size;
  Lookahead next;

  INLINE const Element* stripe(long token) const {
    return reinterpret_cast<const Element*>(stripes.starts[size_t(token) / kStripeTokens]);
  }

  // Slots past `tokens` may hold anything, and so may their scores.
  template <int Height>
  void score(const Query* queries, long tokens, float (*scores)[kSegmentTokens]) {
    constexpr int kVectors = tile_vectors(Height);
    const float* vectors[Height];
    UNROLLED for (int r = 0; r < Height; r++) vectors[r] = queries[r].vector;
    for (long first = 0; first < tokens; first += kVectors * kLanes) {
      const Element* columns[kVectors];
      UNROLLED for (int v = 0; v < kVectors; v++) columns[v] = stripe(first + v * kLanes) + v * kLanes % kStripeTokens;
      Floats sums[Height][kVectors] = {};
      for (long start = 0; start < head_size; start += steps_per_fetch(Height)) {
        next.note_use(steps_per_fetch(Height) * kVectors * kLanes * sizeof(Element));
        for (long i = start; i < start + steps_per_fetch(Height); i++) {
          const void* keys[kVectors];
          UNROLLED for (int v = 0; v < kVectors; v++) keys[v] = columns[v] + i * kStripeTokens;
          add_outer_product<Type>(sums, vectors, i, keys);
        }
      }
      store_tile(sums, scores[0] + first, kSegmentTokens);
    }
  }

  // An int8 cache's scales are applied to the scores and the weights, which are fewer than the elements.
  template <int Height>
  void scale(ScaleKind kind, long tokens, float (*rows)[kSegmentTokens]) const {
    if constexpr (kIsScaled<Type>)
      for (long first = 0; first < tokens; first += kLanes) {
        const Floats scales =
            load<Floats>(stripe(first) + scale_offset(head_size, kind, first % kStripeTokens));
        UNROLLED for (int r = 0; r < Height; r++) store(rows[r] + first, load<Floats>(rows[r] + first) * scales);
      }
  }

  // Multiplies the softmax's weights by V. It does a head's elements from `first` on, as far as whole tiles
  // reach, and returns where it stopped.
  template <int Height, int Vectors>
  long sum_values(const float (*weights)[kSegmentTokens], long tokens, long first, float* partials, long stride) {
    const float* weight_rows[Height];
    UNROLLED for (int r = 0; r < Height; r++) weight_rows[r] = weights[r];
    for (; first + Vectors * kLanes <= head_size; first += Vectors * kLanes) {
      Floats sums[Height][Vectors] = {};
      for (long token = 0; token < tokens;) {
        const Element* at = stripe(token) + (kStripeTokens + token % kStripeTokens) * head_size + first;
        next.note_use(steps_per_fetch(Height) * Vectors * kLanes * sizeof(Element));
        for (const long end = smaller(tokens, token + steps_per_fetch(Height)); token < end; token++, at += head_size) {
          const void* values[Vectors];
          UNROLLED for (int v = 0; v < Vectors; v++) values[v] = at + v * kLanes;
          add_outer_product<Type>(sums, weight_rows, token, values);
        }
      }
      store_tile(sums, partials + first, stride);
    }
    return first;
  }
};

// Turns the scores of a segment's first `tokens` into weights, which are 0 where a query cannot see.
// They are normalised only when the segments are merged, by the two numbers that go to `fields`.
// The rows go side by side, since each alone is one long chain of latencies.
template <int Height>
void softmax(float (*scores)[kSegmentTokens], const Query* queries, long first_token, long tokens, float* fields, long stride) {
  const Floats hidden = splat(-INFINITY);
  Floats shifts[Height], totals[Height] = {};
  for (int r = 0; r < Height; r++) {
    const long visible = smaller(tokens, queries[r].visible_tokens - first_token);
    for (long i = larger(visible, 0L) / kLanes * kLanes; i < tokens; i += kLanes)
      store(scores[r] + i, lane_numbers() < int32_t(visible - i) ? load<Floats>(scores[r] + i) : hidden);
  }
  // Finite, so that a query that sees none of this segment gets weights of 0 and not NaN.
  UNROLLED for (Floats& shift : shifts) shift = splat(-__FLT_MAX__);
  for (long i = 0; i < tokens; i += kLanes)
    UNROLLED for (int r = 0; r < Height; r++) shifts[r] = larger(shifts[r], load<Floats>(scores[r] + i));
  UNROLLED for (int r = 0; r < Height; r++) shifts[r] = splat(fields[r * stride + kLargestScore] = fold<Fold::kMax>(shifts[r]));
  for (long i = 0; i < tokens; i += kLanes) {
    Floats weights[Height];
    UNROLLED for (int r = 0; r < Height; r++) weights[r] = load<Floats>(scores[r] + i) - shifts[r];
    exp_negative(weights);
    UNROLLED for (int r = 0; r < Height; r++) {
      store(scores[r] + i, weights[r]);
      totals[r] += weights[r];
    }
  }
  UNROLLED for (int r = 0; r < Height; r++) fields[r * stride + kTotalWeight] = fold<Fold::kSum>(totals[r]);
}
