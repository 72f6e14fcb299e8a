// The kernels for AVX2 with FMA and F16C. vector.h says what an instruction set must define.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace mlxserve {
namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_float16(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }
INLINE Shorts to_float16(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }

// Without this, compilers regroup a tile's integer sums into a tree and run out of registers.
INLINE Ints pinned(__m256i sums) {
  asm("" : "+x"(sums));
  return Ints(sums);
}

// maddubs adds two products in 16 bits, which 8-bit codes would overflow. They meet 16-bit activations
// instead, at the same two multiplications for 32 products.
template <int Bits>
struct Dot {
  static constexpr int kInputsPerLane = Bits == 8 ? 2 : 4;
  static constexpr int kCodeOffset = 0;
  // A whole block of narrow codes fits 16-bit sums: 16 * 15 * 127 < 2^15.
  static constexpr bool kShortSums = Bits <= 4;

  static INLINE Ints add(Ints sums, Words codes, Words x) {
    if (kInputsPerLane == 2)
      return pinned(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(codes), __m256i(x))));
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(x));
    if (kShortSums) return pinned(_mm256_add_epi16(__m256i(sums), pairs));
    return pinned(_mm256_add_epi32(__m256i(sums), add_pairs(pairs)));
  }
  static INLINE Ints finish(Ints sums) { return kShortSums ? Ints(add_pairs(__m256i(sums))) : sums; }
  static INLINE __m256i add_pairs(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
};

#include "all_ops.h"

}  // namespace

const Kernels kAvx2Kernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
