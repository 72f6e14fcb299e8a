// The pages of K and V, and how a step's rows get into them.
//
//   page     KV head | KV head | ...
//   KV head  stripe | stripe | ...                 one for every 16 tokens
//   stripe   K as [head_size][16] | V as [16][head_size]
//
// With K transposed, the lanes of a vector are tokens when scores are summed, and elements when values are.
#pragma once

#include "rowwise.h"
#include "vector.h"

constexpr long kStripeTokens = 16;

// One KV head of one sequence.
template <class Type>
struct HeadCache {
  using Element = typename Type::Element;

  const AttentionArgs& args;
  const Span& span;
  long head;

  // The stripe that holds `position`.
  Element* keys(long position) const {
    const AttentionShape& shape = args.shape;
    const long page = args.pages[span.first_page + (position >> __builtin_ctzl(shape.page_tokens))];
    const long first_slot = position & (shape.page_tokens - kStripeTokens);
    return reinterpret_cast<Element*>(args.cache) +
           ((page * shape.kv_heads + head) * shape.page_tokens + first_slot) * 2 * shape.head_size;
  }

  void write(long position, const float* key, const float* value) const {
    const long size = args.shape.head_size, slot = position % kStripeTokens;
    Element* stripe = keys(position);
    for (long i = 0; i < size; i += kLanes) {
      Element lanes[kLanes];
      Type::write(lanes, load<Floats>(key + i));
      for (long lane = 0; lane < kLanes; lane++) stripe[(i + lane) * kStripeTokens + slot] = lanes[lane];
      Type::write(stripe + (kStripeTokens + slot) * size + i, load<Floats>(value + i));
    }
  }
};

inline void rotate(float* head, const float* rotation, long size, float scale) {
  const long half = size / 2;
  for (long i = 0; i < half; i += kLanes) {
    const long left = half - i;
    const Floats cosine = load_some(rotation + i, left), sine = load_some(rotation + half + i, left);
    const Floats a = load_some(head + i, left), b = load_some(head + half + i, left);
    store_some(head + i, (a * cosine - b * sine) * scale, left);
    store_some(head + half + i, (b * cosine + a * sine) * scale, left);
  }
}

// Norms and rotates a row in place, folds the softmax scale into its queries, and stores its K and V.
template <class Type>
void prepare_row(const AttentionArgs& args, const Span& span, long row, long position) {
  const AttentionShape& shape = args.shape;
  const long size = shape.head_size;
  float* head = args.qkv + row * shape.qkv_width();
  for (long index = 0; index < shape.query_heads + shape.kv_heads; index++, head += size) {
    const bool is_query = index < shape.query_heads;
    if (args.query_norm)
      normalize_row(head, is_query ? args.query_norm : args.key_norm, args.eps, size, head);
    rotate(head, args.rotations + row * size, size, is_query ? args.scale : 1);
    if (!is_query)
      HeadCache<Type>{args, span, index - shape.query_heads}.write(position, head,
                                                                   head + shape.kv_heads * size);
  }
}
