// Weights, repacked so that the lanes of a vector are outputs and a product needs no sums across lanes.
//
// A matrix is a series of panels of kPanelWidth outputs, the last padded with zeros. A panel is read from
// start to end, and is as large as its rows are in MLX's format. With W = kPanelWidth:
//
//   unquantised panel   input 0: W weights | input 1: W weights | ...
//   quantised panel     group | group | ...
//   group               W scales | W biases, if it has any | block | block ...
//   NVFP4's two groups  W scales | W scales | block
//   block               32 inputs, as `bits` lines
//   line                W 32-bit words, one for each output
//
// Quad q of a block is the codes of inputs q, q + 8, q + 16 and q + 24, one in each byte of a word. Narrow
// codes share the bytes with those of the next quads. Widths that do not divide a byte lie in two planes, low
// bits first: 3 = 2 + 1, 5 = 4 + 1 and 6 = 4 + 2. Where a block has two parts, quad q is inputs 4q to 4q + 3
// instead, so that no quad has two scales.
#pragma once

#include "vector.h"

constexpr long kBlockInputs = 32;
constexpr int kBlockQuads = kBlockInputs / 4;
constexpr long kLineBytes = 4 * kPanelWidth;
// How far ahead of its use a panel is fetched, where it is fetched as one stream.
constexpr long kLeadBytes = 5120;
constexpr uint32_t kEveryByte = 0x01010101;

inline long panel_count(const Format& format) { return ceil_div(format.outputs, kPanelWidth); }

inline long panel_bytes(const Format& format) {
  return kPanelWidth * (format.weight_row_bytes() + (format.has_biases() ? 2 : 1) * format.scale_row_bytes());
}

long packed_bytes(const Format& format) { return panel_count(format) * panel_bytes(format); }

// kAffine here includes kCentred.
template <Coding Kind, int Bits, bool IsSuper = (Kind > Coding::kLevels)>
struct Codec {
  static constexpr bool kIsSuper = IsSuper;
  static constexpr Coding kCoding = Kind;
  static constexpr int kBits = Bits;
  static constexpr int kParts = Kind == Coding::kAffine || Kind == Coding::kMxfp4 || Kind == Coding::kLevels ? 1 : 2;
  // Of the codes as they are multiplied. Without VNNI, codes of under 5 bits would be summed across the parts.
  static constexpr int kDotBits = Kind == Coding::kAffine   ? Bits
                                  : Kind == Coding::kLevels ? 8
                                  : Kind == Coding::kGrid   ? 7
                                                            : std::max(Bits, 5);

  static constexpr int input(int quad, int byte) { return kParts == 2 ? 4 * quad + byte : quad + byte * kBlockQuads; }
};

template <Coding Kind, int Bits>
using CodecOf = Codec<Kind == Coding::kCentred ? Coding::kAffine : Kind, Bits>;

template <class Body>
INLINE void with_codec(const Format& format, const Body& body) {
  switch (format.coding) {
    case Coding::kMxfp4: return body(Codec<Coding::kMxfp4, 4>{});
    case Coding::kNvfp4: return body(Codec<Coding::kNvfp4, 4>{});
    case Coding::kLevels:
      return format.has_superblocks() ? body(Codec<Coding::kLevels, 4, true>{}) : body(Codec<Coding::kLevels, 4>{});
    case Coding::kHalves:
      return with_one_of<6, 3>(format.bits, [&](auto bits) { body(Codec<Coding::kHalves, bits()>{}); });
    case Coding::kAffineHalves: return body(Codec<Coding::kAffineHalves, 2>{});
    case Coding::kGrid: return body(Codec<Coding::kGrid, 8>{});
    default:
      if (format.has_superblocks())
        return with_one_of<4, 5>(format.bits, [&](auto bits) { body(Codec<Coding::kAffine, bits(), true>{}); });
      with_bits(format.bits, [&](auto bits) { body(Codec<Coding::kAffine, bits()>{}); });
  }
}

// Twice the value of each FP4 code, plus kFp4Middle.
alignas(16) constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Reads kLanes of FP4's scales, halved to go with kFp4Levels.
template <int Fp4Scales>
INLINE Floats read_fp4_scales(const uint8_t* from) {
  const Words bytes = Words(widen_signed(from)) & 0xff;
  if (Fp4Scales == 1) return Floats(bytes << 23) * 0.5f;
  // Moved into a float16, an e4m3 number is 256 times too small.
  return from_float16(__builtin_convertvector((bytes & 0x7f) << 7 | (bytes & 0x80) << 8, Shorts)) * 128.0f;
}

// `Width` bits of every code in a block, from bit `FirstBit` up. They fill as many lines, from that line on.
template <int FirstBit, int Width>
struct Plane {
  static constexpr uint32_t kMask = ((1u << Width) - 1) * kEveryByte;
  static constexpr int line(int quad) { return FirstBit + quad * Width / 8; }
  static constexpr int shift(int quad) { return quad * Width % 8; }

  template <class T>
  static INLINE T read(const uint8_t* block, int quad) {
    const T word = load<T>(block + line(quad) * kLineBytes);
    const int down = shift(quad) - FirstBit;
    return (down >= 0 ? word >> down : word << -down) & (kMask << FirstBit);
  }

  static INLINE void add(Words* lines, int quad, Words codes) {
    lines[line(quad)] |= (codes >> FirstBit & kMask) << shift(quad);
  }
};

template <int Bits>
struct Block {
  static constexpr long kBytes = Bits * kLineBytes;
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2;
  using Low = Plane<0, kLowBits>;
  using High = Plane<kLowBits, Bits - kLowBits>;

  // T is Words, or uint32_t for a single output. `block` points at the first output wanted.
  template <class T>
  static INLINE T read_quad(const uint8_t* block, int quad) {
    T codes = Low::template read<T>(block, quad);
    if constexpr (Bits > kLowBits) codes |= High::template read<T>(block, quad);
    return codes;
  }

  // `stream` is MLX's bit stream for 32 inputs, with an output in each lane.
  template <class C>
  static INLINE void write(uint8_t* block, const Words* stream) {
    write_quads(block, [&](int quad) ALWAYS_INLINE {
      Words codes = {};
      UNROLLED for (int i = 0; i < 4; i++) codes |= stream_code(stream, C::input(quad, i)) << 8 * i;
      return codes;
    });
  }

  // The same from a code in each byte.
  template <class C>
  static INLINE void write_bytes(uint8_t* block, const Words* bytes) {
    write_quads(block, [&](int quad) ALWAYS_INLINE {
      if (C::kParts == 2) return bytes[quad];
      Words codes = {};
      UNROLLED for (int i = 0; i < 4; i++) codes |= Block<8>::stream_code(bytes, C::input(quad, i)) << 8 * i;
      return codes;
    });
  }

  template <class Codes>
  static INLINE void write_quads(uint8_t* block, const Codes& codes_of) {
    Words lines[Bits] = {};
    UNROLLED for (int quad = 0; quad < kBlockQuads; quad++) {
      const Words codes = codes_of(quad);
      Low::add(lines, quad, codes);
      if constexpr (Bits > kLowBits) High::add(lines, quad, codes);
    }
    UNROLLED for (int line = 0; line < Bits; line++) store(block + line * kLineBytes, lines[line]);
  }

  static INLINE Words stream_code(const Words* stream, int input) {
    const int word = input * Bits / 32, shift = input * Bits % 32;
    Words code = stream[word] >> shift;
    if (shift + Bits > 32) code |= stream[word + 1] << (32 - shift);
    return code & ((1u << Bits) - 1);
  }
};

// Copies one element from each of `rows` rows into `Width` neighbouring ones, padding with zeros.
template <class Element, long Width>
INLINE void gather_column(const uint8_t* from, long row_bytes, long rows, void* to) {
  if (rows < Width) memset(to, 0, Width * sizeof(Element));
  const long count = smaller(rows, Width);
  PRAGMA(GCC unroll 4)
  for (long row = 0; row < count; row++)
    store(static_cast<Element*>(to) + row, load<Element>(from + row * row_bytes));
}

INLINE uint8_t* gather_floats(FloatType type, const uint8_t* from, long row_bytes, long rows, uint8_t* to) {
  if (type == FloatType::kFloat32)
    gather_column<uint32_t, kPanelWidth>(from, row_bytes, rows, to);
  else
    gather_column<uint16_t, kPanelWidth>(from, row_bytes, rows, to);
  return to + kPanelWidth * size_of(type);
}

inline void pack_float_panel(const Matrix& from, long first_row, uint8_t* to) {
  const Format format = from.format;
  const long row_bytes = format.weight_row_bytes(), rows = format.outputs - first_row;
  for (long offset = 0; offset < row_bytes; offset += size_of(format.type))
    to = gather_floats(format.type, from.weight + first_row * row_bytes + offset, row_bytes, rows, to);
}

// Packs one group's scales and biases, or those of NVFP4's two groups.
inline uint8_t* pack_scales(const Matrix& from, long first_row, long group, uint8_t* to) {
  const Format format = from.format;
  const long row_bytes = format.scale_row_bytes(), rows = format.outputs - first_row;
  if (format.is_fp4()) {
    for (long each = group; each < group + kBlockInputs / format.group_size; each++, to += kPanelWidth)
      gather_column<uint8_t, kPanelWidth>(from.scales + first_row * row_bytes + each, row_bytes, rows, to);
    return to;
  }
  const long offset = first_row * row_bytes + group * size_of(format.type);
  to = gather_floats(format.type, from.scales + offset, row_bytes, rows, to);
  return format.has_biases() ? gather_floats(format.type, from.biases + offset, row_bytes, rows, to) : to;
}

template <class C>
void pack_quantized_panel(const Matrix& from, long first_row, uint8_t* to) {
  const Format format = from.format;
  const long row_bytes = format.weight_row_bytes(), rows = format.outputs - first_row;
  const uint8_t* codes = from.weight + first_row * row_bytes;
  for (long input = 0; input < format.inputs; input += kBlockInputs) {
    if (input % format.group_size == 0) to = pack_scales(from, first_row, input / format.group_size, to);
    for (long row = 0; row < kPanelWidth; row += kLanes) {
      Words stream[C::kBits];
      for (int word = 0; word < C::kBits; word++)
        gather_column<uint32_t, kLanes>(codes + row * row_bytes + 4 * word, row_bytes, rows - row, &stream[word]);
      Block<C::kBits>::template write<C>(to + 4 * row, stream);
    }
    codes += 4 * C::kBits;
    to += Block<C::kBits>::kBytes;
  }
}

// One of kPanelWidth neighbouring floats.
INLINE float read_column(FloatType type, const uint8_t* floats, long column) {
  return read_floats(type, floats + column / kLanes * kLanes * size_of(type))[column % kLanes];
}
