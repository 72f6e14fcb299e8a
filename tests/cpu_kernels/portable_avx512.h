// Stands in for immintrin.h, so that the AVX-512 kernels run on a processor that has only AVX2.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/shuffle.h>

#define AVX512_FEATURES "avx2,fma,f16c"
#define AVX512_VNNI_FEATURES AVX512_FEATURES

// Inlined into every tile, the portable versions would take minutes to compile.
#define OUT_OF_LINE __attribute__((noinline)) inline

OUT_OF_LINE __m512 portable_fmadd(__m512 a, __m512 b, __m512 c) { return simde_mm512_fmadd_ps(a, b, c); }
OUT_OF_LINE __m512i portable_dpbusd(__m512i sums, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sums, a, b);
}
OUT_OF_LINE __m512i portable_maddubs(__m512i a, __m512i b) { return simde_mm512_maddubs_epi16(a, b); }
OUT_OF_LINE __m512i portable_madd(__m512i a, __m512i b) { return simde_mm512_madd_epi16(a, b); }
OUT_OF_LINE __m512i portable_shuffle(__m512i a, __m512i b) { return simde_mm512_shuffle_epi8(a, b); }

// Not every SIMDe has the conversions. Each is its AVX2 namesake on both halves.
template <class To, class ToHalf, class FromHalf, class From, class Convert>
OUT_OF_LINE To by_halves(From from, Convert convert) {
  FromHalf in[2];
  __builtin_memcpy(in, &from, sizeof in);
  const ToHalf out[2] = {convert(in[0]), convert(in[1])};
  To to;
  __builtin_memcpy(&to, out, sizeof to);
  return to;
}

#undef _mm512_fmadd_ps
#undef _mm512_dpbusd_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_maddubs_epi16
#undef _mm512_madd_epi16
#undef _mm512_shuffle_epi8
#define _mm512_shuffle_epi8 portable_shuffle
#define _mm512_maddubs_epi16 portable_maddubs
#define _mm512_madd_epi16 portable_madd
#define _mm512_fmadd_ps portable_fmadd
#define _mm512_dpbusd_epi32 portable_dpbusd
#define _mm512_cvtph_ps(x) by_halves<__m512, __m256, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(x, mode) \
  by_halves<__m256i, __m128i, __m256>(x, [](__m256 h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_cvtepu16_epi32(x) \
  by_halves<__m512i, __m256i, __m128i>(x, [](__m128i h) { return _mm256_cvtepu16_epi32(h); })
#define _mm512_cvtepi8_epi32(x)           \
  by_halves<__m512i, __m256i, long long>( \
      x, [](long long h) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)); })
