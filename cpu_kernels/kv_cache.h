// The pages of K and V, and how a step's rows get into them.
//
//   page     KV head | KV head | ...
//   KV head  stripe | stripe | ...                 one for every 16 tokens
//   stripe   K as [head_size][16] | V as [16][head_size], and for int8 | 16 scales of K | 16 scales of V
//
// With K transposed, the lanes of a vector are tokens when scores are summed, and elements when values are.
#pragma once

#include "activations.h"
#include "rowwise.h"
#include "vector.h"

// Like Stored, for the codes of an int8 cache.
struct Int8Codes {
  using Element = int8_t;

  static INLINE Floats read(const void* from) { return to_floats(widen_signed(from)); }
  static INLINE void write(void* to, Floats x) {
    typedef int8_t Codes __attribute__((vector_size(kLanes)));
    store(to, __builtin_convertvector(nearest(x), Codes));
  }
};

template <class Type>
constexpr bool kIsScaled = std::is_same_v<Type, Int8Codes>;

template <class Body>
INLINE void with_kv_type(const AttentionShape& shape, const Body& body) {
  shape.int8_kv ? body(Int8Codes{}) : with_type(shape.kv_type, body);
}

enum ScaleKind { kKeyScales, kValueScales };

// In bytes from the start of an int8 stripe.
inline long scale_offset(long head_size, ScaleKind kind, long slot) {
  return 2 * kStripeTokens * head_size + (kind * kStripeTokens + slot) * sizeof(float);
}

// One KV head of one sequence.
struct HeadCache {
  const AttentionArgs& args;
  const Span& span;
  long head;

  // The stripe that holds `position`.
  uint8_t* stripe(long position) const {
    const AttentionShape& shape = args.shape;
    const long page = args.pages[span.first_page + (position >> __builtin_ctzl(shape.page_tokens))];
    const long first_slot = position & (shape.page_tokens - kStripeTokens);
    const long slots_before = (page * shape.kv_heads + head) * shape.page_tokens + first_slot;
    return args.cache + slots_before * 2 * shape.vector_bytes();
  }

  // A key is scattered over half a stripe, and stores that miss the cache would wait for each other.
  void prefetch_keys(long position) const {
    const uint8_t* start = stripe(position);
    for (long offset = 0; offset < args.shape.stripe_bytes() / 2; offset += kCacheLineBytes)
      __builtin_prefetch(start + offset);
  }

  template <class Type>
  void write(long position, const float* key, const float* value) const {
    using Element = typename Type::Element;
    const long size = args.shape.head_size, slot = position % kStripeTokens;
    Element* to = reinterpret_cast<Element*>(stripe(position));
    float key_scale = 1, value_scale = 1;
    if constexpr (kIsScaled<Type>) {
      key_scale = largest_magnitude(key, size) / INT8_MAX;
      value_scale = largest_magnitude(value, size) / INT8_MAX;
      store(to + scale_offset(size, kKeyScales, slot), key_scale);
      store(to + scale_offset(size, kValueScales, slot), value_scale);
    }
    for (long i = 0; i < size; i += kLanes) {
      Element lanes[kLanes];
      Type::write(lanes, load<Floats>(key + i) / key_scale);
      for (long lane = 0; lane < kLanes; lane++) to[(i + lane) * kStripeTokens + slot] = lanes[lane];
      Type::write(to + (kStripeTokens + slot) * size + i, load<Floats>(value + i) / value_scale);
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
inline void prepare_row(const AttentionArgs& args, const Span& span, long row, long position) {
  const AttentionShape& shape = args.shape;
  const long size = shape.head_size;
  const auto prepare = [&](long index, const float* norm, float scale) {
    float* head = args.qkv + row * shape.qkv_width() + index * size;
    if (norm) normalize_row(head, norm, args.eps, size, head);
    rotate(head, args.rotations + row * size, size, scale);
    return head;
  };
  for (long head = 0; head < shape.kv_heads; head++) {
    const HeadCache cache = {args, span, head};
    cache.prefetch_keys(position);
    for (long i = 0; i < shape.group(); i++) prepare(head * shape.group() + i, args.query_norm, args.scale);
    const float* key = prepare(shape.query_heads + head, args.key_norm, 1);
    with_kv_type(shape,
                 [&](auto type) { cache.write<decltype(type)>(position, key, key + shape.kv_heads * size); });
  }
}
