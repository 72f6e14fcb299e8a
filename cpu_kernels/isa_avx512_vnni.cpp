// The kernels for AVX-512 with VNNI. vector.h says what an instruction set must define.
#if defined(__x86_64__)
#include "avx512_intrinsics.h"
#include "kernels.h"

BEGIN_TARGET(AVX512_VNNI_FEATURES)
namespace mlxserve {
namespace {

#include "avx512_floats.h"

template <int Bits>
struct Dot {
  static constexpr bool kBoundsPairs = false;
  static constexpr int kCodeOffset = 0;

  Ints sums = {};

  INLINE void add(int, Words codes, Words x) {
    sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
  }
};

#include "all_ops.h"

}  // namespace

const Kernels kAvx512VnniKernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
