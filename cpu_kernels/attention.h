// Attention over pages, which is causal unless a span sees ahead.
//
// The queries that share a KV head share a tile, so K and V are read once for all of them. The context is cut
// into segments at fixed positions. Each gives a partial softmax, and those are merged in order. A row thus
// gets the same result in a prefill or a decode, and whether one thread takes its segments or several do.
#pragma once

#include "segment.h"

// Queries that one task takes through a segment while it is in the cache.
constexpr long kTaskQueries = 8 * kTileRows;
// With fewer tasks than this for each thread, segments become tasks of their own.
constexpr long kTasksPerThread = 4;

// Some queries of one span and KV head, counted token by token and then head by head.
struct QueryRun {
  const Span* span;
  long first_row, kv_head, first, count;

  long visible_tokens(const AttentionShape& shape) const {
    return span->visible_tokens((first + count - 1) / shape.group());
  }
  long first_visible(const AttentionShape& shape) const {
    return shape.first_visible(span->start + first / shape.group());
  }
  long first_segment(const AttentionShape& shape) const { return first_visible(shape) / kSegmentTokens; }
  long segments(const AttentionShape& shape) const {
    return ceil_div(visible_tokens(shape), kSegmentTokens) - first_segment(shape);
  }
};

// One segment of one run.
struct Piece {
  const QueryRun* run;  // Null for none.
  long segment;         // Counted from the run's first.

  long index(const AttentionShape& shape) const { return run->first_segment(shape) + segment; }
  Stripes stripes(const AttentionArgs& args) const {
    if (!run) return {};
    const AttentionShape& shape = args.shape;
    return {{args, *run->span, run->kv_head}, index(shape), run->first_visible(shape), run->visible_tokens(shape)};
  }
};

// Writes a partial for each query of the run, and meanwhile fetches the piece that the thread should get
// next.
template <class Type>
void attend_tiles(const AttentionArgs& args, Piece piece, Piece next, const Query* queries, float* partials) {
  const Stripes own = piece.stripes(args), coming = next.stripes(args);
  const long count = piece.run->count, stride = partial_floats(args.shape),
             first_token = piece.index(args.shape) * kSegmentTokens;
  Segment<Type> segment = {own, args.shape, {coming, args.shape, ceil_div(count, kTileRows)}};
  for_each_tile(count, [&](long first, auto height) {
    constexpr int kHeight = height();
    const Query* tile = queries + first;
    float* to = partials + first * stride;
    const Reach reach = {larger(tile[0].first_visible - first_token, 0L) / kStripeTokens * kStripeTokens,
                         smaller(kSegmentTokens, tile[kHeight - 1].visible_tokens - first_token)};
    alignas(kCacheLineBytes) float scores[kHeight][kSegmentTokens];
    if (reach.first < reach.end) segment.template scaled_scores<kHeight>(tile, reach, scores);
    softmax<kHeight>(scores, tile, first_token, reach, to + args.shape.value_size(), stride);
    segment.template scale<kHeight>(kValueScales, reach, scores);
    if (args.shape.latent_size) return segment.template sum_latents<kHeight>(scores, reach, to, stride);
    const long done = segment.template sum_values<kHeight, tile_vectors(kHeight)>(scores, reach, 0, to, stride);
    segment.template sum_values<kHeight, kStripeTokens / kLanes>(scores, reach, done, to, stride);
  });
}

// `fetched` is the piece that the thread last looked ahead to.
inline void attend(const AttentionArgs& args, Piece piece, Piece next, const Query* queries, float* partials,
                   Piece& fetched) {
  if (fetched.run != piece.run || fetched.segment != piece.segment)
    Lookahead(piece.stripes(args), args.shape, 1).finish();
  with_kv_type(args.shape,
               [&](auto type) { attend_tiles<decltype(type)>(args, piece, next, queries, partials); });
  fetched = next;
}

// Folds a later segment's partials into the running ones.
inline void merge(const AttentionShape& shape, long count, const float* partials, float* running) {
  const long size = shape.value_size(), stride = partial_floats(shape);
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

struct RunQueries {
  Query queries[kTaskQueries];

  RunQueries(const AttentionArgs& args, const QueryRun& run) {
    const AttentionShape& shape = args.shape;
    const long group = shape.group();
    for (long index = 0, token = run.first / group, head = run.first % group; index < run.count; index++) {
      const long row = run.first_row + token, own = run.kv_head * group + head, position = run.span->start + token;
      queries[index] = {args.qkv + row * shape.qkv_width() + own * shape.head_size,
                        args.out + (row * shape.query_heads + own) * shape.value_size(),
                        shape.first_visible(position), run.span->visible_tokens(token),
                        args.sinks ? args.sinks[own] : -INFINITY};
      if (++head == group) head = 0, token++;
    }
  }
};

inline void write_attended(const AttentionShape& shape, long count, const Query* queries,
                           const float* merged) {
  for (const Query* query = queries; query < queries + count; query++, merged += partial_floats(shape)) {
    const float* fields = merged + shape.value_size();
    // A sink is one more score, with no value. If its weight overflows, the output is rightly 0.
    const float sink_weight = query->sink > -INFINITY ? expf(query->sink - fields[kLargestScore]) : 0;
    const float factor = 1 / (fields[kTotalWeight] + sink_weight);
    for (long i = 0; i < shape.value_size(); i += kLanes)
      store(query->out + i, load<Floats>(merged + i) * factor);
  }
}

// One task for each run.
inline void attend_whole(Workspace& workspace, const AttentionArgs& args, const std::vector<QueryRun>& runs) {
  const long run_floats = kTaskQueries * partial_floats(args.shape), threads = workspace.pool.threads();
  float* scratch = reinterpret_cast<float*>(workspace.scratch(threads * 2 * run_floats * sizeof(float)));
  std::vector<Piece> fetched(threads);
  workspace.pool.run(runs.size(), [&](long task, int thread) {
    const QueryRun& run = runs[task];
    const RunQueries known(args, run);
    for (long index = 0; index < run.count; index++)
      for (long i = 0; i < args.shape.head_size; i += kCacheLineBytes / sizeof(float)) {
        __builtin_prefetch(known.queries[index].vector + i);
        __builtin_prefetch(known.queries[index].out + i);
      }
    const Piece after = {&run == &runs.back() ? nullptr : &run + 1, 0};
    float *running = scratch + thread * 2 * run_floats, *partials = running + run_floats;
    for (long index = 0, segments = run.segments(args.shape); index < segments; index++) {
      attend(args, {&run, index}, index + 1 < segments ? Piece{&run, index + 1} : after, known.queries,
             index ? partials : running, fetched[thread]);
      if (index) merge(args.shape, run.count, partials, running);
    }
    write_attended(args.shape, run.count, known.queries, running);
  });
}

// One task for each segment of each run, then one for each run to merge them.
inline void attend_split(Workspace& workspace, const AttentionArgs& args, const std::vector<QueryRun>& runs) {
  const long stride = partial_floats(args.shape);
  std::vector<Piece> pieces, fetched(workspace.pool.threads());
  std::vector<long> run_offsets;
  long floats = 0;
  for (const QueryRun& run : runs) {
    run_offsets.push_back(floats);
    const long segments = run.segments(args.shape);
    for (long index = 0; index < segments; index++) pieces.push_back({&run, index});
    floats += segments * run.count * stride;
  }
  pieces.push_back({});
  float* scratch = reinterpret_cast<float*>(workspace.scratch(floats * sizeof(float)));
  workspace.pool.run(pieces.size() - 1, [&](long task, int thread) {
    const QueryRun& run = *pieces[task].run;
    float* partials = scratch + run_offsets[&run - runs.data()] + pieces[task].segment * run.count * stride;
    attend(args, pieces[task], pieces[task + 1], RunQueries(args, run).queries, partials, fetched[thread]);
  });
  workspace.pool.run(runs.size(), [&](long task, int) {
    const QueryRun& run = runs[task];
    float* running = scratch + run_offsets[task];
    for (long index = 1; index < run.segments(args.shape); index++)
      merge(args.shape, run.count, running + index * run.count * stride, running);
    write_attended(args.shape, run.count, RunQueries(args, run).queries, running);
  });
}

long attention_depth_bytes(const AttentionShape& shape, long context_tokens, int threads) {
  if (shape.window_tokens)
    context_tokens = smaller(context_tokens, shape.window_tokens + kTaskQueries + kSegmentTokens);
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
  for_each_row(workspace, tokens.size(), shape.qkv_width(),
               [&](long row) { prepare_row(args, *tokens[row].span, row, tokens[row].position); });
  if (args.out) split ? attend_split(workspace, args, runs) : attend_whole(workspace, args, runs);
}
