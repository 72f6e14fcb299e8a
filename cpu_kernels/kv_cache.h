// The pages of K and V, and how a step's rows get into them.
//
//   page     KV head | KV head | ...
//   KV head  stripe | stripe | ...                 one for every 16 tokens
//   stripe   K as [head_size][16] | V as [16][head_size], and for int8 | 16 scales of K | 16 scales of V
//
// With K transposed, the lanes of a vector are tokens when scores are summed, and elements when values are.
// A stripe of latents has no V, which is the start of K. In int8, K's scales are for the rest.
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
inline long scale_offset(const AttentionShape& shape, ScaleKind kind, long slot) {
  return kStripeTokens * shape.stored_elements() + (kind * kStripeTokens + slot) * sizeof(float);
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
    return args.cache + slots_before * shape.token_bytes();
  }

  // A key is scattered over half a stripe, and stores that miss the cache would wait for each other.
  void prefetch_keys(long position) const {
    const uint8_t* start = stripe(position);
    for (long offset = 0; offset < args.shape.stripe_bytes() / (args.shape.latent_size ? 1 : 2);
         offset += kCacheLineBytes)
      __builtin_prefetch(start + offset);
  }

  template <class Type>
  void write(long position, const float* key, const float* value) const {
    using Element = typename Type::Element;
    const AttentionShape& shape = args.shape;
    const long size = shape.head_size, latent = shape.latent_size, slot = position % kStripeTokens;
    Element* to = reinterpret_cast<Element*>(stripe(position));
    float key_scale = 1, value_scale = 1;
    if constexpr (kIsScaled<Type>) {
      key_scale = largest_magnitude(key + latent, size - latent) / INT8_MAX;
      value_scale = largest_magnitude(value, shape.value_size()) / INT8_MAX;
      store(to + scale_offset(shape, kKeyScales, slot), key_scale);
      store(to + scale_offset(shape, kValueScales, slot), value_scale);
    }
    for (long i = 0; i < size; i += kLanes) {
      Element lanes[kLanes];
      Type::write(lanes, load<Floats>(key + i) / (i < latent ? value_scale : key_scale));
      for (long lane = 0; lane < kLanes; lane++) to[(i + lane) * kStripeTokens + slot] = lanes[lane];
      if (!latent) Type::write(to + (kStripeTokens + slot) * size + i, load<Floats>(value + i) / value_scale);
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
  const long size = shape.head_size, latent = shape.latent_size;
  const auto prepare = [&](long index, const float* norm, float scale) {
    float* head = args.qkv + row * shape.qkv_width() + index * size;
    if (norm) normalize_row(head, norm, args.eps, shape.value_size(), head);
    for (long i = 0; i < latent; i += kLanes) store(head + i, load<Floats>(head + i) * scale);
    rotate(head + latent, args.rotations + row * shape.rotary_size(), shape.rotary_size(), scale);
    return head;
  };
  for (long head = 0; head < shape.kv_heads; head++) {
    const HeadCache cache = {args, span, head};
    cache.prefetch_keys(position);
    for (long i = 0; i < shape.group(); i++) prepare(head * shape.group() + i, args.query_norm, args.scale);
    if (!shape.has_own_kv) continue;
    float *key = prepare(shape.query_heads + head, args.key_norm, 1),
          *value = latent ? key : key + shape.kv_heads * size;
    if (args.norms_values) normalize_row(value, nullptr, args.eps, size, value);
    with_kv_type(shape, [&](auto type) { cache.write<decltype(type)>(position, key, value); });
  }
}
