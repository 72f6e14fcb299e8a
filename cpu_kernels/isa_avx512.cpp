// The kernels for AVX-512 with VNNI. vector.h says what an instruction set must define.
#if defined(__x86_64__)
#include "kernels.h"

// The tests supply both of these, to run this file on processors without AVX-512.
#ifndef AVX512_FEATURES
// GCC 12 warns about its own intrinsics, which leave unused operands undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#define AVX512_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#endif

BEGIN_TARGET(AVX512_FEATURES)
namespace mlxserve {
namespace {

constexpr int kLanes = 16;
constexpr int kPanelVectors = 4;
#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_float16(Shorts halves) { return _mm512_cvtph_ps(__m256i(halves)); }
INLINE Shorts to_float16(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }

struct ByteDot {
  static constexpr int kInputsPerLane = 4, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
  }
  static INLINE Ints finish(Ints sums) { return sums; }
};

template <int Bits>
using Dot = ByteDot;

#include "all_ops.h"

}  // namespace

const Kernels kAvx512Kernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
