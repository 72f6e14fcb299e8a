// The kernels for AVX2 with FMA and F16C. vector.h says what an instruction set must define.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace mlxserve {
namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
constexpr int kStripVectors = 2;
#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_float16(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }
INLINE Shorts to_float16(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Ints widen_signed(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
INLINE Words look_up(const uint8_t* table, Words bytes) {
  const __m128i entries = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(bytes)));
}

INLINE Ints byte_pairs(Words codes, Words x) {
  return Ints(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
}
INLINE Ints short_pairs(Words a, Words b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

#include "pair_dots.h"

#include "all_ops.h"

}  // namespace

const Kernels kAvx2Kernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
