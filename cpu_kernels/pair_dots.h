// Dot products for x86 without VNNI, from its two instructions that multiply and then add neighbours:
//
//   byte_pairs    unsigned by signed bytes, into 16-bit sums that saturate
//   short_pairs   16 by 16 bits, into 32-bit sums
#pragma once

// Without this, compilers regroup a tile's integer sums into a tree and run out of registers.
INLINE Ints pinned(Ints sums) {
#if defined(__OPTIMIZE__)
  asm volatile("" : "+v"(sums));
#endif
  return sums;
}

INLINE Ints add_pairs(Ints pairs) { return short_pairs(Words(pairs), 0x00010001 + Words{}); }

// Up to 4 bits, a whole block fits 16-bit sums: 16 * 15 * 127 < 2^15.
struct NarrowDot {
  static constexpr int kInputsPerLane = 4, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) {
    return pinned(Ints(Pairs(sums) + Pairs(byte_pairs(codes, x))));
  }
  static INLINE Ints finish(Ints sums) { return add_pairs(sums); }
};

struct MiddleDot {
  static constexpr int kInputsPerLane = 4, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) {
    return pinned(sums + add_pairs(byte_pairs(codes, x)));
  }
  static INLINE Ints finish(Ints sums) { return sums; }
};

// Two products of 8-bit codes would overflow 16 bits. They meet 16-bit activations instead.
struct WideDot {
  static constexpr int kInputsPerLane = 2, kCodeOffset = 0;
  static INLINE Ints add(Ints sums, Words codes, Words x) { return pinned(sums + short_pairs(codes, x)); }
  static INLINE Ints finish(Ints sums) { return sums; }
};

template <int Bits>
using Dot = std::conditional_t<Bits <= 4, NarrowDot, std::conditional_t<Bits <= 6, MiddleDot, WideDot>>;
