// The kernels for AVX-512 without VNNI. vector.h says what an instruction set must define.
#if defined(__x86_64__)
#include "avx512_intrinsics.h"
#include "kernels.h"

BEGIN_TARGET(AVX512_FEATURES)
namespace mlxserve {
namespace {

#include "avx512_floats.h"

INLINE Ints byte_pairs(Words codes, Words x) {
  return Ints(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
}
INLINE Ints short_pairs(Words a, Words b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

#include "pair_dots.h"

#include "all_ops.h"

}  // namespace

const Kernels kAvx512BwKernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
