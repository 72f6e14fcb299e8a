// Weights, repacked so that the lanes of a vector are outputs and a product needs no sums across lanes.
//
// A matrix is a series of panels of kPanelWidth outputs, the last padded with zeros. A panel is read from
// start to end, and is as large as its rows are in MLX's format. With W = kPanelWidth:
//
//   unquantised panel   input 0: W weights | input 1: W weights | ...
//   quantised panel     group | group | ...
//   group               W scales | W biases, unless centred | block | block ...
//   block               32 inputs, as `bits` lines
//   line                W 32-bit words, one for each output
//
// Quad q of a block is the codes of inputs q, q + 8, q + 16 and q + 24, one in each byte of a word. Narrow
// codes share the bytes with those of the next quads. Widths that do not divide a byte lie in two planes, low
// bits first: 3 = 2 + 1, 5 = 4 + 1 and 6 = 4 + 2.
#pragma once

#include "vector.h"

constexpr long kBlockInputs = 32;
constexpr int kBlockQuads = kBlockInputs / 4;
constexpr long kLineBytes = 4 * kPanelWidth;
constexpr uint32_t kEveryByte = 0x01010101;

inline long panel_count(const Format& format) { return ceil_div(format.outputs, kPanelWidth); }

inline long panel_bytes(const Format& format) {
  return kPanelWidth * (format.weight_row_bytes() + (format.centred ? 1 : 2) * format.scale_row_bytes());
}

long packed_bytes(const Format& format) { return panel_count(format) * panel_bytes(format); }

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
  static INLINE void write(uint8_t* block, const Words* stream) {
    Words lines[Bits] = {};
    UNROLLED for (int quad = 0; quad < kBlockQuads; quad++) {
      Words codes = {};
      UNROLLED for (int i = 0; i < 4; i++) codes |= stream_code(stream, quad + i * kBlockQuads) << 8 * i;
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

template <int Bits>
void pack_quantized_panel(const Matrix& from, long first_row, uint8_t* to) {
  const Format format = from.format;
  const long row_bytes = format.weight_row_bytes(), rows = format.outputs - first_row;
  const uint8_t* codes = from.weight + first_row * row_bytes;
  for (long group = 0; group < format.groups(); group++) {
    const long offset = first_row * format.scale_row_bytes() + group * size_of(format.type);
    to = gather_floats(format.type, from.scales + offset, format.scale_row_bytes(), rows, to);
    if (!format.centred) to = gather_floats(format.type, from.biases + offset, format.scale_row_bytes(), rows, to);
    for (long input = 0; input < format.group_size; input += kBlockInputs) {
      for (long row = 0; row < kPanelWidth; row += kLanes) {
        Words stream[Bits];
        for (int word = 0; word < Bits; word++)
          gather_column<uint32_t, kLanes>(codes + row * row_bytes + 4 * word, row_bytes, rows - row,
                                          &stream[word]);
        Block<Bits>::write(to + 4 * row, stream);
      }
      codes += 4 * Bits;
      to += Block<Bits>::kBytes;
    }
  }
}

void pack(Workspace& workspace, const Matrix& from, const Packed& to) {
  workspace.pool.run(panel_count(to.format), [&](long panel, int) {
    uint8_t* data = to.data + panel * panel_bytes(to.format);
    if (!to.format.bits) return pack_float_panel(from, panel * kPanelWidth, data);
    with_bits(to.format.bits,
              [&](auto bits) { pack_quantized_panel<bits()>(from, panel * kPanelWidth, data); });
  });
}

// One of kPanelWidth neighbouring floats.
INLINE float read_column(FloatType type, const uint8_t* floats, long column) {
  return read_floats(type, floats + column / kLanes * kLanes * size_of(type))[column % kLanes];
}

template <int Bits>
void dequantize_column(const Format& format, const uint8_t* panel, long column, float* out) {
  const long scales_bytes = kPanelWidth * size_of(format.type);
  for (long group = 0; group < format.groups(); group++) {
    const float scale = read_column(format.type, panel, column);
    const float bias = format.centred ? -format.middle_code() * scale : read_column(format.type, panel + scales_bytes, column);
    panel += (format.centred ? 1 : 2) * scales_bytes;
    for (long input = 0; input < format.group_size; input += kBlockInputs) {
      for (int quad = 0; quad < kBlockQuads; quad++) {
        const uint32_t codes = Block<Bits>::template read_quad<uint32_t>(panel + 4 * column, quad);
        for (int i = 0; i < 4; i++) out[quad + i * kBlockQuads] = scale * (codes >> 8 * i & 0xff) + bias;
      }
      panel += Block<Bits>::kBytes;
      out += kBlockInputs;
    }
  }
}

void embed(Workspace& workspace, const Packed& table, const int32_t* tokens, long rows, float* out) {
  const Format format = table.format;
  for_each_row(workspace, rows, format.inputs, [&](long row) {
    const uint8_t* panel = table.data + tokens[row] / kPanelWidth * panel_bytes(format);
    const long column = tokens[row] % kPanelWidth;
    float* to = out + row * format.inputs;
    if (format.bits)
      return with_bits(format.bits, [&](auto bits) { dequantize_column<bits()>(format, panel, column, to); });
    for (long input = 0; input < format.inputs; input++)
      to[input] = read_column(format.type, panel + input * kPanelWidth * size_of(format.type), column);
  });
}
