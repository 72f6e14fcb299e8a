// Which kernels this processor can run.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace mlxserve {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Best first.
inline std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> usable;
#if defined(__x86_64__)
  auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
    return usable;
  // The wide registers can be used only if the operating system saves them.
  constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe6;
  unsigned saved_state;
  asm volatile("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has(ebx, bit_AVX2)) return usable;
  if (has(saved_state, kAvx512State) && has(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    if (has(ecx, bit_AVX512VNNI)) usable.push_back({"avx512-vnni", &kAvx512VnniKernels});
    usable.push_back({"avx512-bw", &kAvx512BwKernels});
  }
  if (has(saved_state, kAvxState)) usable.push_back({"avx2", &kAvx2Kernels});
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back({"neon", &kNeonKernels});
#endif
  return usable;
}

}  // namespace mlxserve
