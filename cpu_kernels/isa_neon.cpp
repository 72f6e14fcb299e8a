// The kernels for NEON with the dot-product extension. vector.h says what an instruction set must define.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels.h"

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace mlxserve {
namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kStripVectors = 2;
#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats from_float16(Shorts halves) { return vcvt_f32_f16(float16x4_t(halves)); }
INLINE Shorts to_float16(Floats x) { return Shorts(vcvt_f16_f32(x)); }
INLINE Words widen(Shorts x) { return vmovl_u16(x); }
INLINE Ints widen_signed(const void* from) {
  int32_t four;
  memcpy(&four, from, sizeof four);
  return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(four)))));
}
INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}

template <int Bits>
struct Dot {
  static constexpr bool kBoundsPairs = false;
  // sdot takes signed bytes on both sides, so 8-bit codes are moved down by 128.
  static constexpr int kCodeOffset = Bits == 8 ? 128 : 0;

  Ints sums = {};

  INLINE void add(int, Words codes, Words x) {
    sums = vdotq_s32(sums, int8x16_t(kCodeOffset ? codes ^ 0x80808080u : codes), int8x16_t(x));
  }
};

#include "all_ops.h"

}  // namespace

const Kernels kNeonKernels = kAllOps;

}  // namespace mlxserve
END_TARGET
#endif
