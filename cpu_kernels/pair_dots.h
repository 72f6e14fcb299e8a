// Dot products for x86 without VNNI, from its two instructions that multiply and then add neighbours:
//
//   byte_pairs    unsigned by signed bytes, into 16-bit sums that saturate
//   short_pairs   16 by 16 bits, into 32-bit sums
#pragma once

// Without this, compilers regroup integer sums into a tree and run out of registers.
template <class Vector>
INLINE Vector pinned(Vector sums) {
#if defined(__OPTIMIZE__)
  asm volatile("" : "+v"(sums));
#endif
  return sums;
}

template <int Bits>
struct Dot {
  // 255 * 128 fits 16 bits, and 255 * (127 + 127) does not.
  static constexpr bool kBoundsPairs = Bits == 8;
  static constexpr int kCodeOffset = 0;
  // Products are added in 16 bits for as long as they cannot overflow.
  static constexpr int kQuadsInPairs = Bits == 8 ? 1 : Bits <= 4 ? 8 : 128 >> Bits;

  Pairs pairs;
  Ints sums = {};

  INLINE void add(int quad, Words codes, Words x) {
    const Pairs products = Pairs(byte_pairs(codes, x));
    pairs = quad % kQuadsInPairs ? pinned(pairs + products) : products;
    if ((quad + 1) % kQuadsInPairs) return;
    const Ints wide = short_pairs(Words(pairs), 0x00010001 + Words{});
    sums = pinned(sums + wide);
  }
};
