// Causal attention over pages.
//
// The queries that share a KV head share a tile, so K and V are read once for all of them. The context is cut
// into segments at fixed positions. Each gives a partial softmax, and those are merged in order. A row thus
// gets the same result in a prefill or a decode, and whether one thread takes its segments or several do.
#pragma once

#include "kv_cache.h"
#include "vector.h"

constexpr long kSegmentTokens = 256;
constexpr long kSegmentStripes = kSegmentTokens / kStripeTokens;
// Queries that one task takes through a segment while it is in the cache.
constexpr long kTaskQueries = 8 * kTileRows;
// With fewer tasks than this for each thread, segments become tasks of their own.
constexpr long kTasksPerThread = 4;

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

// Some queries of one span and KV head, counted token by token and then head by head.
struct QueryRun {
  const Span* span;
  long first_row, kv_head, first, count;

  Query query(const AttentionArgs& args, long index) const {
    const AttentionShape& shape = args.shape;
    const long token = (first + index) / shape.group(), row = first_row + token;
    const long offset = (kv_head * shape.group() + (first + index) % shape.group()) * shape.head_size;
    return {args.qkv + row * shape.qkv_width() + offset,
            args.out + row * shape.query_heads * shape.head_size + offset, span->start + token + 1};
  }

  long visible_tokens(const AttentionShape& shape) const {
    return span->start + (first + count - 1) / shape.group() + 1;
  }
  long segments(const AttentionShape& shape) const { return ceil_div(visible_tokens(shape), kSegmentTokens); }
};

// Low tiles are made wider, to keep enough independent sums in flight.
constexpr int tile_vectors(int height) { return height <= 3 ? 4 : kPanelVectors; }

// Fetches the next segment from memory in address order, as fast as this one is used. Left to the order in
// which tiles read it, a page is too scattered for the processor to fetch ahead.
class Lookahead {
 public:
  template <class Type>
  Lookahead(const HeadCache<Type>& cache, long first_token, long context_tokens)
      : stripe_bytes_(2 * kStripeTokens * cache.args.shape.vector_bytes()) {
    const long end = smaller(context_tokens, first_token + kSegmentTokens);
    for (long token = round_up(end, kStripeTokens) - kStripeTokens; token >= first_token;
         token -= kStripeTokens)
      waiting_[count_++] = reinterpret_cast<const uint8_t*>(cache.keys(token));
  }

  INLINE void fetch(long bytes) {
    if (at_ >= end_) {
      if (!count_) return;
      at_ = waiting_[--count_];
      end_ = at_ + stripe_bytes_;
    }
    UNROLLED for (long offset = 0; offset < bytes; offset += kCacheLineBytes)
      __builtin_prefetch(at_ + offset);
    at_ += bytes;
  }

 private:
  const uint8_t *at_ = nullptr, *end_ = nullptr, *waiting_[kSegmentStripes];
  long stripe_bytes_, count_ = 0;
};

template <class Type>
struct Segment {
  using Element = typename Type::Element;

  long first_token, head_size;
  // Entries past the end of the context repeat the last stripe, so that a wide tile can read them.
  const Element* stripes[kSegmentStripes];
  Lookahead next;

  Segment(const HeadCache<Type>& cache, long index, long context_tokens)
      : first_token(index * kSegmentTokens),
        head_size(cache.args.shape.head_size),
        next(cache, first_token + kSegmentTokens, context_tokens) {
    for (long stripe = 0; stripe < kSegmentStripes; stripe++)
      stripes[stripe] = cache.keys(smaller(first_token + stripe * kStripeTokens, context_tokens - 1));
  }

  // Slots past `tokens` may hold anything, and so may their scores.
  template <int Height>
  void score(const Query* queries, long tokens, float (*scores)[kSegmentTokens]) {
    constexpr int kVectors = tile_vectors(Height);
    const float* vectors[Height];
    UNROLLED for (int r = 0; r < Height; r++) vectors[r] = queries[r].vector;
    for (long first = 0; first < tokens; first += kVectors * kLanes) {
      const Element* const* stripe = stripes + first / kStripeTokens;
      Floats sums[Height][kVectors] = {};
      PRAGMA(GCC unroll 2)
      for (long i = 0; i < head_size; i++) {
        next.fetch(kVectors * kLanes * sizeof(Element));
        const void* keys[kVectors];
        UNROLLED for (int v = 0; v < kVectors; v++)
          keys[v] = stripe[v * kLanes / kStripeTokens] + i * kStripeTokens + v * kLanes % kStripeTokens;
        add_outer_product<Type>(sums, vectors, i, keys);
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
            load<Floats>(stripes[first / kStripeTokens] + scale_offset(head_size, kind, first % kStripeTokens));
        UNROLLED for (int r = 0; r < Height; r++) store(rows[r] + first, load<Floats>(rows[r] + first) * scales);
      }
  }

  // Sums elements from `first` on, as far as whole tiles reach, and returns where it stopped.
  template <int Height, int Vectors>
  long weigh(const float (*weights)[kSegmentTokens], long tokens, long first, float* partials, long stride) {
    const float* weight_rows[Height];
    UNROLLED for (int r = 0; r < Height; r++) weight_rows[r] = weights[r];
    for (; first + Vectors * kLanes <= head_size; first += Vectors * kLanes) {
      Floats sums[Height][Vectors] = {};
      for (long token = 0; token < tokens;) {
        const Element* at = stripes[token / kStripeTokens] + kStripeTokens * head_size + first;
        for (const long end = smaller(tokens, token + kStripeTokens); token < end; token++, at += head_size) {
          next.fetch(Vectors * kLanes * sizeof(Element));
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

// Turns `tokens` scores into weights, of which all past `visible` are 0.
inline void soften(float* scores, long visible, long tokens, float* fields) {
  const Floats hidden = splat(-INFINITY);
  for (long i = larger(visible, 0L) / kLanes * kLanes; i < tokens; i += kLanes)
    store(scores + i, lane_numbers() < int32_t(visible - i) ? load<Floats>(scores + i) : hidden);
  // Finite, so that a query that sees none of this segment gets weights of 0 and not NaN.
  Floats largest = splat(-__FLT_MAX__), total = {};
  for (long i = 0; i < tokens; i += kLanes) largest = larger(largest, load<Floats>(scores + i));
  const float shift = fields[kLargestScore] = fold<Fold::kMax>(largest);
  for (long i = 0; i < tokens; i += kLanes) {
    const Floats weights = exp_negative(load<Floats>(scores + i) - shift);
    store(scores + i, weights);
    total += weights;
  }
  fields[kTotalWeight] = fold<Fold::kSum>(total);
}

// Writes a partial for each query of the run.
template <class Type>
void attend_segment(const AttentionArgs& args, const QueryRun& run, const Query* queries, long index,
                    float* partials) {
  Segment<Type> segment({args, *run.span, run.kv_head}, index, run.visible_tokens(args.shape));
  const long stride = partial_floats(args.shape);
  for_each_tile(run.count, [&](long first, auto height) {
    constexpr int kHeight = height();
    const Query* tile = queries + first;
    float* to = partials + first * stride;
    const long tokens = smaller(kSegmentTokens, tile[kHeight - 1].visible_tokens - segment.first_token);
    alignas(kCacheLineBytes) float scores[kHeight][kSegmentTokens];
    segment.template score<kHeight>(tile, tokens, scores);
    segment.template scale<kHeight>(kKeyScales, tokens, scores);
    for (int r = 0; r < kHeight; r++)
      soften(scores[r], smaller(tokens, tile[r].visible_tokens - segment.first_token), tokens,
             to + r * stride + segment.head_size);
    segment.template scale<kHeight>(kValueScales, tokens, scores);
    const long done = segment.template weigh<kHeight, tile_vectors(kHeight)>(scores, tokens, 0, to, stride);
    segment.template weigh<kHeight, kStripeTokens / kLanes>(scores, tokens, done, to, stride);
  });
}

// Folds a later segment's partials into the running ones.
inline void merge(const AttentionShape& shape, long count, const float* partials, float* running) {
  const long size = shape.head_size, stride = partial_floats(shape);
  for (long query = 0; query < count; query++, partials += stride, running += stride) {
    const float* added = partials + size;
    float* kept = running + size;
    const float largest = larger(kept[kLargestScore], added[kLargestScore]);
    const Floats keep = exp_negative(splat(kept[kLargestScore] - largest));
    const Floats add = exp_negative(splat(added[kLargestScore] - largest));
    for (long i = 0; i < size; i += kLanes)
      store(running + i, multiply_add(load<Floats>(partials + i), add, load<Floats>(running + i) * keep));
    kept[kLargestScore] = largest;
    kept[kTotalWeight] = added[kTotalWeight] * add[0] + kept[kTotalWeight] * keep[0];
  }
}

inline void write_attended(const AttentionArgs& args, const QueryRun& run, const float* merged) {
  const long size = args.shape.head_size;
  for (long index = 0; index < run.count; index++, merged += partial_floats(args.shape)) {
    float* out = run.query(args, index).out;
    for (long i = 0; i < size; i += kLanes)
      store(out + i, load<Floats>(merged + i) / merged[size + kTotalWeight]);
  }
}

struct RunQueries {
  Query queries[kTaskQueries];

  RunQueries(const AttentionArgs& args, const QueryRun& run) {
    for (long index = 0; index < run.count; index++) queries[index] = run.query(args, index);
  }
};

// One task for each run.
template <class Type>
void attend_whole(Workspace& workspace, const AttentionArgs& args, const std::vector<QueryRun>& runs) {
  const long run_floats = kTaskQueries * partial_floats(args.shape);
  float* scratch =
      reinterpret_cast<float*>(workspace.scratch(workspace.pool.threads() * 2 * run_floats * sizeof(float)));
  workspace.pool.run(runs.size(), [&](long task, int thread) {
    const QueryRun& run = runs[task];
    const RunQueries known(args, run);
    float *running = scratch + thread * 2 * run_floats, *partials = running + run_floats;
    for (long index = 0; index < run.segments(args.shape); index++) {
      attend_segment<Type>(args, run, known.queries, index, index ? partials : running);
      if (index) merge(args.shape, run.count, partials, running);
    }
    write_attended(args, run, running);
  });
}

// One task for each segment of each run, then one for each run to merge them.
template <class Type>
void attend_split(Workspace& workspace, const AttentionArgs& args, const std::vector<QueryRun>& runs) {
  struct Piece {
    const QueryRun* run;
    long segment, offset;
  };
  const long stride = partial_floats(args.shape);
  std::vector<Piece> pieces;
  std::vector<long> run_offsets;
  long floats = 0;
  for (const QueryRun& run : runs) {
    run_offsets.push_back(floats);
    for (long index = 0; index < run.segments(args.shape); index++, floats += run.count * stride)
      pieces.push_back({&run, index, floats});
  }
  float* scratch = reinterpret_cast<float*>(workspace.scratch(floats * sizeof(float)));
  workspace.pool.run(pieces.size(), [&](long task, int) {
    const Piece& piece = pieces[task];
    attend_segment<Type>(args, *piece.run, RunQueries(args, *piece.run).queries, piece.segment,
                         scratch + piece.offset);
  });
  workspace.pool.run(runs.size(), [&](long task, int) {
    const QueryRun& run = runs[task];
    float* running = scratch + run_offsets[task];
    for (long index = 1; index < run.segments(args.shape); index++)
      merge(args.shape, run.count, running + index * run.count * stride, running);
    write_attended(args, run, running);
  });
}

long attention_depth_bytes(const AttentionShape& shape, long context_tokens, int threads) {
  const long queries = threads > 1 ? kTasksPerThread * threads * kTaskQueries : 0;
  return queries * ceil_div(context_tokens, kSegmentTokens) * partial_floats(shape) * sizeof(float);
}

void attention(Workspace& workspace, const AttentionArgs& args) {
  struct Token {
    const Span* span;
    long position;
  };
  const AttentionShape& shape = args.shape;
  std::vector<Token> tokens;
  std::vector<QueryRun> runs;
  long most_segments = 0;
  for (const Span* span = args.spans; span < args.spans + args.span_count; span++) {
    const long queries = span->count * shape.group();
    for (long head = 0; head < shape.kv_heads; head++)
      for (long first = 0; first < queries; first += kTaskQueries)
        runs.push_back({span, long(tokens.size()), head, first, smaller(kTaskQueries, queries - first)});
    for (long token = 0; token < span->count; token++) tokens.push_back({span, span->start + token});
    most_segments = larger(most_segments, runs.back().segments(shape));
  }
  const int threads = workspace.pool.threads();
  const bool split = threads > 1 && most_segments > 1 && long(runs.size()) < kTasksPerThread * threads;
  with_kv_type(shape, [&](auto type) {
    using Type = decltype(type);
    for_each_row(workspace, tokens.size(), shape.qkv_width(),
                 [&](long row) { prepare_row<Type>(args, *tokens[row].span, row, tokens[row].position); });
    split ? attend_split<Type>(workspace, args, runs) : attend_whole<Type>(workspace, args, runs);
  });
}
