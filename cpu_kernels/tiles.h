// A few rows of activations times one panel of weights.
//
// Each output is summed in one fixed order, whatever the tile's height and whether or not the panel was
// unpacked, so a row's result does not depend on the other rows of the batch or on the number of threads.
#pragma once

#include "activations.h"
#include "weights.h"

// How far ahead of a tile its weights are fetched from memory.
constexpr long kPrefetchBytes = 2048;

// Tiles reach a row only through these pointers, so any rows in any order can share one.
struct Row {
  const uint8_t* input;
  const float* residual;  // May be null.
  float* out;
};

struct Panel {
  Format format;
  const uint8_t* data;
  const float* bias;  // The matrix's. May be null.
  long first_output;
};

INLINE void prefetch_ahead(const uint8_t* at, long bytes) {
  UNROLLED for (long offset = 0; offset < bytes; offset += kCacheLineBytes)
    __builtin_prefetch(at + kPrefetchBytes + offset);
}

// A tile's outputs are a row apart, which no processor fetches ahead by itself.
INLINE void prefetch_outputs(const Panel& panel, const Row* rows, int height) {
  for (int r = 0; r < height; r++)
    UNROLLED for (long i = 0; i <= kPanelWidth; i += kCacheLineBytes / sizeof(float)) {
      const long output = panel.first_output + smaller(i, kPanelWidth - 1);
      __builtin_prefetch(rows[r].out + output);
      if (rows[r].residual) __builtin_prefetch(rows[r].residual + output);
    }
}

INLINE void write_outputs(const Panel& panel, const Row& row, const Floats* totals) {
  UNROLLED for (int v = 0; v < kPanelVectors; v++) {
    const long output = panel.first_output + v * kLanes, left = panel.format.outputs - output;
    if (left <= 0) return;
    Floats y = totals[v];
    if (panel.bias) y += load_some(panel.bias + output, left);
    if (row.residual) y += load_some(row.residual + output, left);
    store_some(row.out + output, y, left);
  }
}

// Not inlined: the handling of a ragged last panel is long, and the same for every tile.
__attribute__((noinline)) void write_tile(const Panel& panel, const Row* rows, int height,
                                          const Floats (*totals)[kPanelVectors]) {
  for (int r = 0; r < height; r++) write_outputs(panel, rows[r], totals[r]);
}

template <class Type, int Height>
void float_tile(const Panel& panel, const Row* rows) {
  constexpr long kVectorBytes = kLanes * sizeof(typename Type::Element);
  const float* inputs[Height];
  UNROLLED for (int r = 0; r < Height; r++) inputs[r] = reinterpret_cast<const float*>(rows[r].input);
  Floats sums[Height][kPanelVectors] = {}, totals[Height][kPanelVectors];
  const uint8_t* at = panel.data;
  prefetch_outputs(panel, rows, Height);
  PRAGMA(GCC unroll 2)
  for (long input = 0; input < panel.format.inputs; input++, at += kPanelVectors * kVectorBytes) {
    prefetch_ahead(at, kPanelVectors * kVectorBytes);
    const void* weights[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; v++) weights[v] = at + v * kVectorBytes;
    add_outer_product<Type>(sums, inputs, input, weights);
  }
  // A copy, so that the sums themselves never need an address.
  store_tile(sums, reinterpret_cast<float*>(totals), kPanelWidth);
  write_tile(panel, rows, Height, totals);
}

// A step is the codes that meet one 32-bit word of activations: a quad, or its even or odd bytes.
template <class D>
constexpr int kBlockSteps = kBlockInputs / D::kInputsPerLane;

// Blocks as weights.h lays them out.
template <int Bits>
struct PackedBlocks {
  using D = Dot<Bits>;
  static constexpr long kBytes = Block<Bits>::kBytes;
  static constexpr bool kFromMemory = true;

  static INLINE Words read(const uint8_t* block, int step) {
    if (D::kInputsPerLane == 4) return Block<Bits>::template read_quad<Words>(block, step);
    const Pairs quad = Pairs(Block<Bits>::template read_quad<Words>(block, step / 2));
    return Words(step % 2 ? quad >> 8 : quad & 0xff);
  }
};

// Blocks with a line for each step, in a panel whose scales and biases are float32.
template <class BlockDot>
struct UnpackedBlocks {
  using D = BlockDot;
  static constexpr long kBytes = kBlockSteps<D> * kLineBytes;
  static constexpr bool kFromMemory = false;

  static INLINE Words read(const uint8_t* block, int step) { return load<Words>(block + step * kLineBytes); }

  static long panel_bytes(const Format& format) {
    return format.inputs / kBlockInputs * kBytes + format.groups() * 2 * kLineBytes;
  }
};

// Does once what every tile of a tall batch would otherwise do again.
template <int Bits>
Panel unpack(Panel panel, uint8_t* to) {
  const Format format = panel.format;
  const uint8_t* at = panel.data;
  panel.data = to;
  panel.format.type = FloatType::kFloat32;
  for (long group = format.groups(); group > 0; group--) {
    for (int v = 0; v < 2 * kPanelVectors; v++, at += kLanes * size_of(format.type), to += sizeof(Floats))
      store(to, read_floats(format.type, at));
    for (long input = 0; input < format.group_size; input += kBlockInputs, at += Block<Bits>::kBytes) {
      prefetch_ahead(at, Block<Bits>::kBytes);
      UNROLLED for (int step = 0; step < kBlockSteps<Dot<Bits>>; step++)
        UNROLLED for (int v = 0; v < kPanelVectors; v++, to += sizeof(Words))
          store(to, PackedBlocks<Bits>::read(at + v * sizeof(Words), step));
    }
  }
  return panel;
}

// `offset` is that of the block's codes in a row of activations.
template <class Blocks, int Height>
INLINE void add_block(const uint8_t* block, const Row* rows, long offset,
                      Ints (&sums)[Height][kPanelVectors]) {
  using D = typename Blocks::D;
  if (Blocks::kFromMemory) prefetch_ahead(block, Blocks::kBytes);
  UNROLLED for (int step = 0; step < kBlockSteps<D>; step++) {
    Words codes[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; v++) codes[v] = Blocks::read(block + v * sizeof(Words), step);
    const int word = D::kInputsPerLane == 4 ? step : step / 2 + step % 2 * kBlockQuads;
    UNROLLED for (int r = 0; r < Height; r++) {
      const Words x = splat_word(load<uint32_t>(rows[r].input + offset + word * sizeof(uint32_t)));
      UNROLLED for (int v = 0; v < kPanelVectors; v++) sums[r][v] = D::add(sums[r][v], codes[v], x);
    }
  }
}

// Codes are multiplied exactly, as integers. For each group, total += scale * sum(code * x) + bias * sum(x).
// A run is the blocks that share a scale of the weights and one of the activations.
template <class Blocks, int Height, int RunBlocks>
void quantized_tile(const Panel& panel, const Row* rows) {
  using D = typename Blocks::D;
  constexpr bool kScalePerBlock = D::kInputsPerLane == 4;
  const FloatType type = Blocks::kFromMemory ? panel.format.type : FloatType::kFloat32;
  const ActivationLayout layout(panel.format, D::kInputsPerLane);
  const long blocks = panel.format.inputs / kBlockInputs,
             group_blocks = panel.format.group_size / kBlockInputs;
  const long vector_bytes = kLanes * size_of(type);
  const auto row_float = [&](int r, long offset, long index) {
    return rows[r].input + offset + index * sizeof(float);
  };
  const uint8_t* at = panel.data;
  prefetch_outputs(panel, rows, Height);

  Floats totals[Height][kPanelVectors];
  UNROLLED for (int r = 0; r < Height; r++)
    UNROLLED for (Floats& total : totals[r]) total = Floats{};
  for (long group = 0, block = 0; block < blocks; group++) {
    const uint8_t *scales = at, *biases = at + kPanelVectors * vector_bytes;
    at += 2 * kPanelVectors * vector_bytes;
    if (Blocks::kFromMemory) prefetch_ahead(scales, kLineBytes);
    for (const long end = block + group_blocks; block < end; block += RunBlocks) {
      Ints sums[Height][kPanelVectors] = {};
      UNROLLED for (int i = 0; i < RunBlocks; i++, at += Blocks::kBytes)
        add_block<Blocks>(at, rows, (block + i) * kBlockSteps<D> * sizeof(uint32_t), sums);
      // The integer sums need every register, so the totals must stay in memory.
      if (Height > 2) asm volatile("" : : "r"(totals) : "memory");
      UNROLLED for (int v = 0; v < kPanelVectors; v++) {
        const Floats weight_scale = read_floats(type, scales + v * vector_bytes);
        UNROLLED for (int r = 0; r < Height; r++) {
          Floats scale = weight_scale;
          if (kScalePerBlock) scale *= load<float>(row_float(r, layout.scales_offset, block));
          totals[r][v] = multiply_add(to_floats(D::finish(sums[r][v])), scale, totals[r][v]);
        }
      }
    }
    UNROLLED for (int v = 0; v < kPanelVectors; v++) {
      Floats bias = read_floats(type, biases + v * vector_bytes);
      if (D::kCodeOffset)
        bias = multiply_add(read_floats(type, scales + v * vector_bytes), splat(D::kCodeOffset), bias);
      UNROLLED for (int r = 0; r < Height; r++)
        totals[r][v] =
            multiply_add(bias, splat(load<float>(row_float(r, layout.sums_offset, group))), totals[r][v]);
    }
  }
  if (!kScalePerBlock)
    UNROLLED for (int r = 0; r < Height; r++)
      UNROLLED for (Floats& total : totals[r]) total *= load<float>(row_float(r, layout.scales_offset, 0));
  write_tile(panel, rows, Height, totals);
}
