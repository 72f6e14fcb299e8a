// One decoder for each of GGUF's block types. The Metal kernels and the CPU kernels both include this file.
//
// A block holds 32 or 256 weights. `sub` counts runs of 32 in it, and `quad` runs of 4 in those. The comment
// on each decoder gives the block's layout, with sizes in bytes.
//
// B reads a block: on a GPU one, and on a CPU one in each lane of a vector. It has the types Word and Float, and
//
//   word(at)       the four bytes at an offset
//   half_at(at)    the float16 at an offset
//   half_of(word)  the float16 with these bits
//   number(word)   a whole number as a Float
//   grid(index)    an entry of the type's codebook, which has the codes of weights i and i + 4 in byte i

// ggml's numbers for the types. From IQ2_XXS on, a code is an index into the 16 levels of a codebook.
enum GgufTypeId {
  Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
  IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29
};

template <int ID>
struct GgufTag {};

// Four weights, each scale * code + bias, with a code in each byte.
template <typename B>
struct Quad {
  typename B::Word codes;
  typename B::Float scale;
  typename B::Float bias;
};

template <typename B>
METAL_FUNC Quad<B> centred(typename B::Word codes, typename B::Float scale, float middle) {
  return Quad<B>{codes, scale, scale * -middle};
}

// Returns `width` bits of each byte.
template <typename Word>
METAL_FUNC Word of_each_byte(Word word, int shift, int width) {
  return (word >> shift) & (((1u << width) - 1u) * 0x01010101u);
}

// Moves each of the low four bits into a byte of its own.
template <typename Word>
METAL_FUNC Word spread(Word bits) {
  return ((bits & 15u) * 0x00204081u) & 0x01010101u;
}

// Returns entry `index` of an array of `width`-bit numbers.
template <typename B>
METAL_FUNC typename B::Word entry(B block, int at, int index, int width) {
  return (block.word(at + index * width / 32 * 4) >> (index * width % 32)) & ((1u << width) - 1u);
}

// 16 bytes hold 16 codes in their low halves, and the next 16 in their high ones.
template <typename B>
METAL_FUNC typename B::Word nibbles(B block, int at, int quad) {
  return of_each_byte(block.word(at + quad % 4 * 4), quad / 4 * 4, 4);
}

// Each 32 bytes hold `width` bits of the codes of 8 / width subs.
template <typename B>
METAL_FUNC typename B::Word plane(B block, int at, int sub, int quad, int width) {
  return of_each_byte(block.word(at + sub * width / 8 * 32 + 4 * quad), sub * width % 8, width);
}

// scale 2 | codes 16
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q4_0>, B block, int, int quad) {
  return centred<B>(nibbles(block, 2, quad), block.half_at(0), 8.0f);
}

// scale 2 | bias 2 | codes 16
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q4_1>, B block, int, int quad) {
  return Quad<B>{nibbles(block, 4, quad), block.half_at(0), block.half_at(2)};
}

// scale 2 | top bits 4 | low bits 16
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q5_0>, B block, int, int quad) {
  return centred<B>(nibbles(block, 6, quad) | spread(block.word(2) >> (4 * quad)) << 4, block.half_at(0), 16.0f);
}

// scale 2 | bias 2 | top bits 4 | low bits 16
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q5_1>, B block, int, int quad) {
  const auto codes = nibbles(block, 8, quad) | spread(block.word(4) >> (4 * quad)) << 4;
  return Quad<B>{codes, block.half_at(0), block.half_at(2)};
}

// scale 2 | signed codes 32
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q8_0>, B block, int, int quad) {
  return centred<B>(block.word(2 + 4 * quad) ^ 0x80808080u, block.half_at(0), 128.0f);
}

// factors of the scale and of the minimum, for each 16 weights 16 | codes 64 | scale 2 | minimum 2
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q2_K>, B block, int sub, int quad) {
  const auto factors = entry(block, 0, 2 * sub + quad / 4, 8);
  const auto scale = block.half_at(80) * block.number(factors & 15u);
  return Quad<B>{plane(block, 16, sub, quad, 2), scale, -block.half_at(82) * block.number(factors >> 4)};
}

// top bits 32 | low bits 64 | factors' low bits 8 | factors' top bits 4 | scale 2
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q3_K>, B block, int sub, int quad) {
  const int part = 2 * sub + quad / 4;
  const auto factor = entry(block, 96, part % 8 * 2 + part / 8, 4) | entry(block, 104, part % 4 * 4 + part / 4, 2) << 4;
  const auto codes = plane(block, 32, sub, quad, 2) | plane(block, 0, sub, quad, 1) << 2;
  return centred<B>(codes, block.half_at(108) * (block.number(factor) - 32.0f), 4.0f);
}

// Eight 6-bit factors of the scale (kind 0), and eight of the minimum. The first four of each have a byte, which
// they share with the top bits of the last four.
template <typename B>
METAL_FUNC typename B::Float k_factor(B block, int sub, int kind) {
  const auto shared = entry(block, 4 + 4 * kind, sub % 4, 8);
  return block.number(sub < 4 ? shared & 63u : entry(block, 12, sub % 4 * 2 + kind, 4) | (shared >> 6) << 4);
}

template <typename B>
METAL_FUNC Quad<B> with_k_factors(B block, int sub, typename B::Word codes) {
  return Quad<B>{codes, block.half_at(0) * k_factor(block, sub, 0), -block.half_at(2) * k_factor(block, sub, 1)};
}

// scale 2 | minimum 2 | factors 12 | codes 128
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q4_K>, B block, int sub, int quad) {
  return with_k_factors(block, sub, plane(block, 16, sub, quad, 4));
}

// scale 2 | minimum 2 | factors 12 | top bits 32 | low bits 128
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q5_K>, B block, int sub, int quad) {
  return with_k_factors(block, sub, plane(block, 48, sub, quad, 4) | plane(block, 16, sub, quad, 1) << 4);
}

// low bits 128 | top bits 64 | signed factors 16 | scale 2
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<Q6_K>, B block, int sub, int quad) {
  const auto low = plane(block, sub / 4 * 64 + sub % 2 * 32, sub / 2 % 2, quad, 4);
  const auto factor = block.number(entry(block, 192, 2 * sub + quad / 4, 8) ^ 128u) - 128.0f;
  return centred<B>(low | plane(block, 128, sub, quad, 2) << 4, block.half_at(208) * factor, 32.0f);
}

// scale 2 | codes 16
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ4_NL>, B block, int, int quad) {
  return centred<B>(nibbles(block, 2, quad), block.half_at(0), 0.0f);
}

// scale 2 | factors' top bits 2 | factors' low bits 4 | codes 128
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ4_XS>, B block, int sub, int quad) {
  const auto factor = entry(block, 4, sub, 4) | entry(block, 0, 8 + sub, 2) << 4;
  return centred<B>(nibbles(block, 8 + 16 * sub, quad), block.half_at(0) * (block.number(factor) - 32.0f), 0.0f);
}

// Seven stored signs, and an eighth that makes their number even.
template <typename Word>
METAL_FUNC Word with_parity(Word signs) {
  Word parity = signs & 127u;
  parity ^= parity >> 4;
  parity ^= parity >> 2;
  return (signs & 127u) | ((parity ^ parity >> 1) & 1u) << 7;
}

// The scale is `unit` times an odd number. A sign chooses the upper eight levels.
template <typename B>
METAL_FUNC Quad<B> from_grid(
    B block, typename B::Word codes, typename B::Word signs, typename B::Float unit, typename B::Word factor) {
  return centred<B>((codes & 0x07070707u) | spread(signs) << 3, unit * block.number(2u * factor + 1u), 0.0f);
}

// The same where an entry of the grid has eight weights.
template <typename B>
METAL_FUNC Quad<B> from_wide_grid(
    B block, int quad, typename B::Word index, typename B::Word signs, typename B::Float scale,
    typename B::Word factor) {
  return from_grid(block, block.grid(index) >> (quad % 2 * 4), signs >> (quad % 2 * 4), scale * 0.125f, factor);
}

// scale 2 | 8 times: indices 4 | signs and a factor 4
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ2_XXS>, B block, int sub, int quad) {
  const auto rest = block.word(6 + 8 * sub);
  const auto signs = with_parity(rest >> (quad / 2 * 7));
  return from_wide_grid(block, quad, entry(block, 2 + 8 * sub, quad / 2, 8), signs, block.half_at(0), rest >> 28);
}

// scale 2 | indices of 9 bits, each with its signs 64 | factors 8
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ2_XS>, B block, int sub, int quad) {
  const auto both = entry(block, 2, 4 * sub + quad / 2, 16);
  const auto factor = entry(block, 66, 2 * sub + quad / 4, 4);
  return from_wide_grid(block, quad, both & 511u, with_parity(both >> 9), block.half_at(0), factor);
}

// scale 2 | indices' low bits 32 | signs 32 | indices' top bits 8 | factors 8
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ2_S>, B block, int sub, int quad) {
  const int group = 4 * sub + quad / 2;
  const auto index = entry(block, 2, group, 8) | entry(block, 66, group, 2) << 8;
  return from_wide_grid(
      block, quad, index, entry(block, 34, group, 8), block.half_at(0), entry(block, 74, group / 2, 4));
}

// scale 2 | indices 64 | 8 times: signs and a factor 4
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ3_XXS>, B block, int sub, int quad) {
  const auto rest = block.word(66 + 4 * sub);
  const auto signs = with_parity(rest >> (quad / 2 * 7)) >> (quad % 2 * 4);
  return from_grid(block, block.grid(entry(block, 2, 8 * sub + quad, 8)), signs, block.half_at(0) * 0.25f, rest >> 28);
}

// scale 2 | indices' low bits 64 | indices' top bits 8 | signs 32 | factors 4
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ3_S>, B block, int sub, int quad) {
  const int group = 8 * sub + quad;
  const auto index = entry(block, 2, group, 8) | entry(block, 66, group, 1) << 8;
  return from_grid(block, block.grid(index), entry(block, 74, group, 4), block.half_at(0), entry(block, 106, sub, 4));
}

// scale 2 | indices' low bits 32 | 8 times: their top bits, a factor and a sign 2
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ1_S>, B block, int sub, int quad) {
  const auto rest = entry(block, 34, sub, 16);
  const auto index = entry(block, 2, 4 * sub + quad / 2, 8) | (rest >> (quad / 2 * 3) & 7u) << 8;
  return from_wide_grid(block, quad, index, (rest >> 15) * 255u, block.half_at(0), rest >> 12 & 7u);
}

// indices' low bits 32 | their top bits, each with a sign 16 | 4 times: four factors and a quarter of the scale 2
template <typename B>
METAL_FUNC Quad<B> decode(GgufTag<IQ1_M>, B block, int sub, int quad) {
  const int group = 4 * sub + quad / 2;
  const auto rest = entry(block, 32, group, 4);
  const auto low = entry(block, 48, 3, 4) | entry(block, 48, 7, 4) << 4;
  const auto scale = block.half_of(low | entry(block, 48, 11, 4) << 8 | entry(block, 48, 15, 4) << 12);
  const auto factor = entry(block, 48, sub / 2, 16) >> (group / 2 % 4 * 3) & 7u;
  return from_wide_grid(block, quad, entry(block, 0, group, 8) | (rest & 7u) << 8, (rest >> 3) * 255u, scale, factor);
}
