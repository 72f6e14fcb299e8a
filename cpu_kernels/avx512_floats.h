// The primitives that both AVX-512 builds share: all but the dot products.
#pragma once

constexpr int kLanes = 16;
constexpr int kPanelVectors = 4;
constexpr int kStripVectors = 2;
#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_float16(Shorts halves) { return _mm512_cvtph_ps(__m256i(halves)); }
INLINE Shorts to_float16(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
INLINE Ints widen_signed(const void* from) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
INLINE Words look_up(const uint8_t* table, Words bytes) {
  const __m128i entries = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), __m512i(bytes)));
}
