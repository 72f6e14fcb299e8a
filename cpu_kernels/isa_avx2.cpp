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
  asm volatile("" : "+x"(sums));
  return Ints(sums);
}

INLINE __m256i add_pairs(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Up to 4 bits, a whole block fits 16-bit sums: 16 * 15 * 127 < 2^15.
struct NarrowDot {
  static constexpr int kInputsPerLane = 4, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) {
    return pinned(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
  }
  static INLINE Ints finish(Ints sums) { return Ints(add_pairs(__m256i(sums))); }
};

struct MiddleDot {
  static constexpr int kInputsPerLane = 4, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) {
    return pinned(
        _mm256_add_epi32(__m256i(sums), add_pairs(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)))));
  }
  static INLINE Ints finish(Ints sums) { return sums; }
};

// maddubs adds two products in 16 bits, which 8-bit codes would overflow. They meet 16-bit activations
// instead, at the same two multiplications for 32 products.
struct WideDot {
  static constexpr int kInputsPerLane = 2, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) {
    return pinned(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(codes), __m256i(x))));
  }
  static INLINE Ints finish(Ints sums) { return sums; }
};

template <int Bits>
using Dot = std::conditional_t<Bits <= 4, NarrowDot, std::conditional_t<Bits <= 6, MiddleDot, WideDot>>;

#include "all_ops.h"

}  // namespace

const Kernels kAvx2Kernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
