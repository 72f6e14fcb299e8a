// A tile of queries against one segment of a KV head's context: scores, softmax and the sum of values.
#pragma once

#include "kv_cache.h"

constexpr long kSegmentTokens = 256;
constexpr long kSegmentStripes = kSegmentTokens / kStripeTokens;

// A softmax over some keys: value_size() weighted sums of values, then these two.
enum PartialField { kLargestScore, kTotalWeight };

inline long partial_floats(const AttentionShape& shape) {
  return shape.value_size() + kCacheLineBytes / sizeof(float);
}

struct Query {
  const float* vector;
  float* out;
  long first_visible, visible_tokens;
  float sink;
};

// The tokens of a segment that a tile reads. `first` begins a stripe.
struct Reach {
  long first, end;
};

// Low tiles are made wider, to keep enough independent sums in flight.
constexpr int tile_vectors(int height) { return height <= 3 ? 8 : kPanelVectors; }

// Steps of a tile between two calls to the lookahead. It divides a stripe and a head.
constexpr long steps_per_fetch(int height) { return height <= 3 ? 4 : kStripeTokens; }

// Where a segment lies. Entries outside `first` to `count` repeat the nearest stripe, so that a wide tile can
// read them: a page that has left the window may be anybody's.
struct Stripes {
  const uint8_t* starts[kSegmentStripes];
  long first = 0, count = 0;

  Stripes() = default;
  Stripes(const HeadCache& cache, long index, long first_visible, long context_tokens) {
    const long first_token = index * kSegmentTokens;
    first = larger(first_visible - first_token, 0L) / kStripeTokens;
    count = smaller(kSegmentStripes, ceil_div(context_tokens - first_token, kStripeTokens));
    for (long i = 0; i < kSegmentStripes; i++)
      starts[i] = cache.stripe(first_token + smaller(larger(i, first), count - 1) * kStripeTokens);
  }
};

// Fetches the next segment from memory as fast as this one is used, two stripes side by side. Left to the
// order in which tiles read it, a page is too scattered for the processor to fetch ahead.
class Lookahead {
 public:
  // The segment in use is read once by each of `tiles`.
  Lookahead(const Stripes& stripes, const AttentionShape& shape, long tiles)
      : pair_(stripes.starts + stripes.first / 2 * 2),
        end_(stripes.starts + stripes.count),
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
  const AttentionShape& shape;
  Lookahead next;

  INLINE const Element* stripe(long token) const {
    return reinterpret_cast<const Element*>(stripes.starts[size_t(token) / kStripeTokens]);
  }

  // Multiplies elements `first_element` to `end_element` of each key. Slots outside the reach may hold anything,
  // and so may their scores.
  template <int Height>
  void score(const Query* queries, Reach reach, long first_element, long end_element, float (*scores)[kSegmentTokens]) {
    constexpr int kVectors = tile_vectors(Height);
    constexpr long kTokens = kVectors * kLanes;
    const float* vectors[Height];
    UNROLLED for (int r = 0; r < Height; r++) vectors[r] = queries[r].vector;
    for (long first = reach.first / kTokens * kTokens; first < reach.end; first += kTokens) {
      const Element* columns[kVectors];
      UNROLLED for (int v = 0; v < kVectors; v++) columns[v] = stripe(first + v * kLanes) + v * kLanes % kStripeTokens;
      Floats sums[Height][kVectors] = {};
      for (long start = first_element; start < end_element; start += steps_per_fetch(Height)) {
        next.note_use(steps_per_fetch(Height) * kTokens * sizeof(Element));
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
  void scale(ScaleKind kind, Reach reach, float (*rows)[kSegmentTokens]) const {
    if constexpr (kIsScaled<Type>)
      for (long first = reach.first; first < reach.end; first += kLanes) {
        const Floats scales = load<Floats>(stripe(first) + scale_offset(shape, kind, first % kStripeTokens));
        UNROLLED for (int r = 0; r < Height; r++) store(rows[r] + first, load<Floats>(rows[r] + first) * scales);
      }
  }

  template <int Height>
  void scaled_scores(const Query* queries, Reach reach, float (*scores)[kSegmentTokens]) {
    const long apart = kIsScaled<Type> ? shape.latent_size : 0;
    score<Height>(queries, reach, apart, shape.head_size, scores);
    scale<Height>(kKeyScales, reach, scores);
    if (!apart) return;
    alignas(kCacheLineBytes) float more[Height][kSegmentTokens];
    score<Height>(queries, reach, 0, apart, more);
    scale<Height>(kValueScales, reach, more);
    for (int r = 0; r < Height; r++)
      for (long i = reach.first; i < reach.end; i += kLanes)
        store(scores[r] + i, load<Floats>(scores[r] + i) + load<Floats>(more[r] + i));
  }

  // Multiplies the softmax's weights by V. It does a head's elements from `first` on, as far as whole tiles
  // reach, and returns where it stopped.
  template <int Height, int Vectors>
  long sum_values(const float (*weights)[kSegmentTokens], Reach reach, long first, float* partials, long stride) {
    const long head_size = shape.head_size;
    const float* weight_rows[Height];
    UNROLLED for (int r = 0; r < Height; r++) weight_rows[r] = weights[r];
    for (; first + Vectors * kLanes <= head_size; first += Vectors * kLanes) {
      Floats sums[Height][Vectors] = {};
      for (long token = reach.first; token < reach.end;) {
        const Element* at = stripe(token) + (kStripeTokens + token % kStripeTokens) * head_size + first;
        next.note_use(steps_per_fetch(Height) * Vectors * kLanes * sizeof(Element));
        for (const long end = smaller(reach.end, token + steps_per_fetch(Height)); token < end;
             token++, at += head_size) {
          const void* values[Vectors];
          UNROLLED for (int v = 0; v < Vectors; v++) values[v] = at + v * kLanes;
          add_outer_product<Type>(sums, weight_rows, token, values);
        }
      }
      store_tile(sums, partials + first, stride);
    }
    return first;
  }

  // The same for latents. They lie transposed, so the lanes are tokens, and are added up at the end.
  template <int Height>
  void sum_latents(const float (*weights)[kSegmentTokens], Reach reach, float* partials, long stride) const {
    for (long first = 0; first < shape.latent_size; first += kPanelVectors) {
      Floats sums[Height][kPanelVectors] = {};
      const auto add = [&](long token, auto is_ragged) ALWAYS_INLINE {
        const auto seen = [&](Floats x) ALWAYS_INLINE {
          return is_ragged() ? lane_numbers() < int32_t(reach.end - token) ? x : Floats{} : x;
        };
        const Element* at = stripe(token) + first * kStripeTokens + token % kStripeTokens;
        Floats values[kPanelVectors];
        UNROLLED for (int v = 0; v < kPanelVectors; v++) values[v] = seen(Type::read(at + v * kStripeTokens));
        UNROLLED for (int r = 0; r < Height; r++) {
          const Floats weight = seen(load<Floats>(weights[r] + token));
          UNROLLED for (int v = 0; v < kPanelVectors; v++) sums[r][v] = multiply_add(weight, values[v], sums[r][v]);
        }
      };
      long token = reach.first;
      for (; token + kLanes <= reach.end; token += kLanes) add(token, std::false_type{});
      if (token < reach.end) add(token, std::true_type{});
      UNROLLED for (int r = 0; r < Height; r++)
        UNROLLED for (int v = 0; v < kPanelVectors; v++)
          partials[r * stride + first + v] = fold<Fold::kSum>(sums[r][v]);
    }
  }
};

// Turns the scores within a tile's reach into weights, which are 0 where a query cannot see.
// They are normalised only when the segments are merged, by the two numbers that go to `fields`.
// The rows go side by side, since each alone is one long chain of latencies.
template <int Height>
void softmax(float (*scores)[kSegmentTokens], const Query* queries, long first_token, Reach reach, float* fields,
             long stride) {
  const long tokens = reach.end;
  const Floats hidden = splat(-INFINITY);
  Floats shifts[Height], totals[Height] = {};
  for (int r = 0; r < Height; r++) {
    const long visible = smaller(tokens, queries[r].visible_tokens - first_token);
    for (long i = larger(visible, reach.first) / kLanes * kLanes; i < tokens; i += kLanes)
      store(scores[r] + i, lane_numbers() < int32_t(visible - i) ? load<Floats>(scores[r] + i) : hidden);
    const long passed = smaller(tokens, queries[r].first_visible - first_token);
    for (long i = reach.first; i < passed; i += kLanes)
      store(scores[r] + i, lane_numbers() < int32_t(passed - i) ? hidden : load<Floats>(scores[r] + i));
  }
  // Finite, so that a query that sees none of this segment gets weights of 0 and not NaN.
  UNROLLED for (Floats& shift : shifts) shift = splat(-__FLT_MAX__);
  for (long i = reach.first; i < tokens; i += kLanes)
    UNROLLED for (int r = 0; r < Height; r++) shifts[r] = larger(shifts[r], load<Floats>(scores[r] + i));
  UNROLLED for (int r = 0; r < Height; r++)
    shifts[r] = splat(fields[r * stride + kLargestScore] = fold<Fold::kMax>(shifts[r]));
  for (long i = reach.first; i < tokens; i += kLanes) {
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
