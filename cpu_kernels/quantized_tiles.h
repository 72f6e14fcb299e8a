// The tiles of quantised weights. Both give every output the same arithmetic in the same order.
#pragma once

#include "panels.h"
#include "tiles.h"

// The totals of so many rows stay in the L1 cache.
constexpr long kQuantizedTileRows = 48;

// A block's codes for `Vectors` vectors of outputs.
template <class C>
struct StripCodes {
  const uint8_t *block, *levels;

  INLINE StripCodes(const Format& format, const BlockView& view, int first_vector)
      : block(view.codes + first_vector * sizeof(Words)),
        levels(C::kCoding == Coding::kLevels ? format.codebook->levels : kFp4Levels) {}

  INLINE Words codes(int quad, int v) const {
    const Words stored = Block<C::kBits>::template read_quad<Words>(block + v * sizeof(Words), quad);
    constexpr bool kLooksUp =
        C::kCoding == Coding::kLevels || C::kCoding == Coding::kMxfp4 || C::kCoding == Coding::kNvfp4;
    return kLooksUp ? look_up(levels, stored) : stored;
  }
};

// The same with their group's scales, for blocks of one part.
template <class C, bool AddsBias, int Vectors>
struct WholeStrip : StripCodes<C> {
  using Sums = Dot<C::kDotBits>;

  Floats scales[Vectors], biases[Vectors];

  INLINE WholeStrip(const Format& format, const BlockView& view, int first_vector)
      : StripCodes<C>(format, view, first_vector) {
    if constexpr (C::kCoding == Coding::kMxfp4) {
      UNROLLED for (int v = 0; v < Vectors; v++)
        scales[v] = read_fp4_scales<1>(view.group + (first_vector + v) * kLanes);
    } else {
      with_type(C::kIsSuper ? FloatType::kFloat32 : format.type, [&](auto stored) ALWAYS_INLINE {
        using Type = decltype(stored);
        const auto* from = reinterpret_cast<const typename Type::Element*>(view.group) + first_vector * kLanes;
        UNROLLED for (int v = 0; v < Vectors; v++) {
          scales[v] = Type::read(from + v * kLanes);
          if (AddsBias) biases[v] = Type::read(from + kPanelWidth + v * kLanes);
        }
      });
    }
    if (AddsBias && Sums::kCodeOffset)
      UNROLLED for (int v = 0; v < Vectors; v++)
        biases[v] = multiply_add(scales[v], splat(Sums::kCodeOffset), biases[v]);
  }

  static INLINE void add(Sums& dot, int quad, Words codes, const RoundedBlock& x) {
    dot.add(quad, codes, splat_word(x.quads[quad]));
  }

  // Codes were multiplied exactly, as integers. Now total += scale * sum(code * x) + bias * sum(x).
  INLINE void finish(const RoundedBlock& x, const Sums* dots, Floats* totals) const {
    const Floats scale = splat(x.scale), sum = splat(x.sum);
    UNROLLED for (int v = 0; v < Vectors; v++) {
      const Floats product = to_floats(dots[v].sums);
      totals[v] = AddsBias ? multiply_add(product * scale, scales[v], multiply_add(biases[v], sum, totals[v]))
                           : multiply_add(multiply_add(product, scale, sum), scales[v], totals[v]);
    }
  }
};

// The products of each half of a block, apart.
template <int Bits>
struct HalfDots {
  Dot<Bits> halves[2];
};

// For blocks of two parts.
template <class C, int Vectors>
struct HalvesStrip : StripCodes<C> {
  using Sums = HalfDots<C::kDotBits>;
  static constexpr bool kHasBiases = has_biases(C::kCoding);
  static constexpr int kPartQuads = kBlockQuads / 2;

  Floats scales[2][Vectors];
  const uint8_t* biases;

  INLINE HalvesStrip(const Format& format, const BlockView& view, int first_vector)
      : StripCodes<C>(format, view, first_vector), biases(view.group + 2 * kLineBytes + first_vector * sizeof(Floats)) {
    UNROLLED for (int part = 0; part < 2; part++)
      UNROLLED for (int v = 0; v < Vectors; v++) {
        const long first = part * kPanelWidth + (first_vector + v) * kLanes;
        scales[part][v] = C::kCoding == Coding::kNvfp4 ? read_fp4_scales<2>(view.group + first)
                                                       : load<Floats>(view.group + 4 * first);
      }
  }

  static INLINE void add(Sums& dots, int quad, Words codes, const RoundedBlock& x) {
    const int part = quad / kPartQuads;
    if (!kHasBiases && quad % kPartQuads == 0) dots.halves[part].sums = Ints(splat_word(x.offsets[part]));
    dots.halves[part].add(quad % kPartQuads, codes, splat_word(x.quads[quad]));
  }

  INLINE void finish(const RoundedBlock& x, const Sums* dots, Floats* totals) const {
    UNROLLED for (int v = 0; v < Vectors; v++) {
      Floats products[2], total = totals[v];
      UNROLLED for (int part = 0; part < 2; part++) {
        products[part] = to_floats(dots[v].halves[part].sums);
        if (kHasBiases)
          total =
              multiply_add(load<Floats>(biases + part * kLineBytes + v * sizeof(Floats)), splat(x.sums[part]), total);
      }
      totals[v] =
          multiply_add(multiply_add(products[1], scales[1][v], products[0] * scales[0][v]), splat(x.scale), total);
    }
  }
};

template <class C, bool AddsBias, int Vectors>
using Strip = std::conditional_t<C::kParts == 1, WholeStrip<C, AddsBias, Vectors>, HalvesStrip<C, Vectors>>;

INLINE const RoundedBlock& input_block(const Row& row, long index) {
  return reinterpret_cast<const RoundedBlock*>(row.input)[index];
}

// One row uses each code once, so it is the totals that stay in registers.
template <class C>
void quantized_row(const Panel& panel, const Row& row) {
  Floats sums[1][kPanelVectors] = {}, totals[1][kPanelVectors];
  const Format format = panel.format;
  Stream<8, true> stream(panel.data);
  prefetch_outputs(panel, &row, 1);
  for_each_block<C>(format, panel.data, [&](auto adds_bias, const BlockView& view) ALWAYS_INLINE {
    stream.reach(view.end);
    using S = Strip<C, adds_bias(), kPanelVectors>;
    const S strip(format, view, 0);
    const RoundedBlock& x = input_block(row, view.index);
    typename S::Sums dots[kPanelVectors];
    UNROLLED for (int quad = 0; quad < kBlockQuads; quad++)
      UNROLLED for (int v = 0; v < kPanelVectors; v++) S::add(dots[v], quad, strip.codes(quad, v), x);
    strip.finish(x, dots, sums[0]);
  });
  store_tile(sums, reinterpret_cast<float*>(totals), kPanelWidth);
  write_tile(panel, &row, 1, totals);
}

using RowsStream = Stream<4>;

// The codes are unpacked once, and stay in registers while every row passes by. `stream` should get to `end`.
template <class S>
INLINE void add_strip(const S& strip, const Row* rows, long count, long index, Floats* totals, RowsStream& stream,
                      const uint8_t* end) {
  using Sums = typename S::Sums;
  Words codes[kBlockQuads][kStripVectors];
  UNROLLED for (int quad = 0; quad < kBlockQuads; quad++)
    UNROLLED for (int v = 0; v < kStripVectors; v++) codes[quad][v] = strip.codes(quad, v);
  const auto add_half = [&](const RoundedBlock& x, Sums* dots, int half) ALWAYS_INLINE {
    UNROLLED for (int quad = half * kBlockQuads / 2; quad < (half + 1) * kBlockQuads / 2; quad++)
      UNROLLED for (int v = 0; v < kStripVectors; v++) S::add(dots[v], quad, codes[quad][v], x);
  };
  // Fetching is spread over the rows, so that memory is busy while they are.
  stream.reach(end - (count - 1) * RowsStream::kStepBytes);
  const RoundedBlock* x = &input_block(rows[0], index);
  Sums dots[kStripVectors];
  add_half(*x, dots, 0);
  add_half(*x, dots, 1);
  // A row is finished while the next is multiplied: by itself, each is too long a chain of latencies.
  for (const Row* row = rows + 1; row != rows + count; row++, totals += kPanelVectors) {
    if (stream.is_behind(end)) stream.step();
    const RoundedBlock* next = &input_block(*row, index);
    Sums next_dots[kStripVectors];
    add_half(*next, next_dots, 0);
    strip.finish(*x, dots, totals);
    add_half(*next, next_dots, 1);
    UNROLLED for (int v = 0; v < kStripVectors; v++) dots[v] = next_dots[v];
    x = next;
  }
  strip.finish(*x, dots, totals);
}

template <class C>
void quantized_tile(const Panel& panel, const Row* rows, long count) {
  if (count == 1) return quantized_row<C>(panel, rows[0]);
  Floats totals[kQuantizedTileRows][kPanelVectors];
  for (long r = 0; r < count; r++)
    UNROLLED for (Floats& total : totals[r]) total = Floats{};
  const Format format = panel.format;
  const long last_block = panel.format.inputs / kBlockInputs - 1;
  long prefetched_rows = 0;
  RowsStream stream(panel.data);
  for_each_block<C>(format, panel.data, [&](auto adds_bias, const BlockView& view) ALWAYS_INLINE {
    // Two rows a block, towards the end.
    for (; prefetched_rows < count - 2 * (last_block - view.index); prefetched_rows++)
      prefetch_outputs(panel, rows + prefetched_rows, 1);
    for (int first = 0; first < kPanelVectors; first += kStripVectors)
      add_strip(Strip<C, adds_bias(), kStripVectors>(format, view, first), rows, count, view.index, &totals[0][first],
                stream, view.end - Block<C::kBits>::kBytes / kPanelVectors * (kPanelVectors - first - kStripVectors));
  });
  write_tile(panel, rows, count, totals);
}
