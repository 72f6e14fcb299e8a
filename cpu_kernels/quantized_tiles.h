// The tiles of quantised weights. Both give every output the same arithmetic in the same order.
#pragma once

#include "tiles.h"

// The totals of so many rows stay in the L1 cache.
constexpr long kQuantizedTileRows = 48;

// A block's codes for `Vectors` vectors of outputs, with their group's scales.
template <int Bits, bool AddsBias, int Vectors>
struct AffineStrip {
  using Sums = Dot<Bits>;

  const uint8_t* block;
  Floats scales[Vectors], biases[Vectors];

  INLINE AffineStrip(FloatType type, const uint8_t* group, const uint8_t* whole_block, int first_vector)
      : block(whole_block + first_vector * sizeof(Words)) {
    with_type(type, [&](auto stored) ALWAYS_INLINE {
      using Type = decltype(stored);
      const auto* from = reinterpret_cast<const typename Type::Element*>(group) + first_vector * kLanes;
    UNROLLED for (int v = 0; v < Vectors; v++) {
        scales[v] = Type::read(from + v * kLanes);
        if (AddsBias) biases[v] = Type::read(from + kPanelWidth + v * kLanes);
      }
    });
    if (AddsBias && Dot<Bits>::kCodeOffset)
      UNROLLED for (int v = 0; v < Vectors; v++)
        biases[v] = multiply_add(scales[v], splat(Dot<Bits>::kCodeOffset), biases[v]);
  }

  INLINE Words codes(int quad, int v) const {
    return Block<Bits>::template read_quad<Words>(block + v * sizeof(Words), quad);
  }

  // Codes were multiplied exactly, as integers. Now total += scale * sum(code * x) + bias * sum(x).
  INLINE void finish(const RoundedBlock& x, const Dot<Bits>* dots, Floats* totals) const {
    const Floats scale = splat(x.scale), sum = splat(x.sum);
    UNROLLED for (int v = 0; v < Vectors; v++) {
      const Floats product = to_floats(dots[v].sums);
      totals[v] = AddsBias ? multiply_add(product * scale, scales[v], multiply_add(biases[v], sum, totals[v]))
                           : multiply_add(multiply_add(product, scale, sum), scales[v], totals[v]);
    }
  }
};

// The products of each half of a block, apart.
struct HalfDots {
  Dot<kFp4DotBits> halves[2];

  INLINE void add(int quad, Words codes, Words x) { halves[2 * quad / kBlockQuads].add(quad % (kBlockQuads / 2), codes, x); }
};

template <int Scales, int Vectors>
struct Fp4Strip {
  using Sums = std::conditional_t<Scales == 1, Dot<kFp4DotBits>, HalfDots>;

  const uint8_t* block;
  Floats scales[Scales][Vectors];

  INLINE Fp4Strip(FloatType, const uint8_t* group, const uint8_t* whole_block, int first_vector)
      : block(whole_block + first_vector * sizeof(Words)) {
    UNROLLED for (int s = 0; s < Scales; s++)
      UNROLLED for (int v = 0; v < Vectors; v++)
        scales[s][v] = read_fp4_scales<Scales>(group + s * kPanelWidth + (first_vector + v) * kLanes);
  }

  INLINE Words codes(int quad, int v) const {
    return look_up(kFp4Levels, Block<4>::read_quad<Words>(block + v * sizeof(Words), quad));
  }

  INLINE void finish(const RoundedBlock& x, const Sums* dots, Floats* totals) const {
    const Floats scale = splat(x.scale);
    UNROLLED for (int v = 0; v < Vectors; v++) {
      if constexpr (Scales == 1) {
        totals[v] = multiply_add(multiply_add(to_floats(dots[v].sums), scale, splat(x.sum)), scales[0][v], totals[v]);
      } else {
        const Floats low = to_floats(dots[v].halves[0].sums - int32_t(x.half_sums[0])) * scales[0][v];
        const Floats both = multiply_add(to_floats(dots[v].halves[1].sums - int32_t(x.half_sums[1])), scales[1][v], low);
        totals[v] = multiply_add(both, scale, totals[v]);
      }
    }
  }
};

template <class C, bool AddsBias, int Vectors>
using Strip = std::conditional_t<C::kFp4Scales == 0, AffineStrip<C::kBits, AddsBias, Vectors>, Fp4Strip<C::kFp4Scales, Vectors>>;

// Calls body(adds_bias, group, block, block_index) along a panel. A group's last block adds its bias.
template <class C, class Body>
INLINE void for_each_block(const Panel& panel, const Body& body) {
  const Format format = panel.format;
  const bool has_biases = !C::kFp4Scales && format.has_biases();
  const long header_bytes = kPanelWidth * (C::kFp4Scales ? C::kFp4Scales : size_of(format.type) * (has_biases ? 2 : 1));
  const long blocks = format.inputs / kBlockInputs, group_blocks = ceil_div(format.group_size, kBlockInputs);
  const uint8_t* at = panel.data;
  for (long block = 0; block < blocks;) {
    const uint8_t* group = at;
    at += header_bytes;
    for (const long end = block + group_blocks; block < end; block++, at += Block<C::kBits>::kBytes)
      if (!has_biases || block + 1 < end)
        body(std::false_type{}, group, at, block);
      else
        body(std::true_type{}, group, at, block);
  }
}

INLINE const RoundedBlock& input_block(const Row& row, long index) {
  return reinterpret_cast<const RoundedBlock*>(row.input)[index];
}

// One row uses each code once, so it is the totals that stay in registers.
template <class C>
void quantized_row(const Panel& panel, const Row& row) {
  Floats sums[1][kPanelVectors] = {}, totals[1][kPanelVectors];
  const FloatType type = panel.format.type;
  Stream<8, true> stream(panel.data);
  prefetch_outputs(panel, &row, 1);
  for_each_block<C>(panel, [&](auto adds_bias, const uint8_t* group, const uint8_t* block, long index) ALWAYS_INLINE {
    stream.reach(block + Block<C::kBits>::kBytes);
    using S = Strip<C, adds_bias(), kPanelVectors>;
    const S strip(type, group, block, 0);
    const RoundedBlock& x = input_block(row, index);
    typename S::Sums dots[kPanelVectors];
    UNROLLED for (int quad = 0; quad < kBlockQuads; quad++)
      UNROLLED for (int v = 0; v < kPanelVectors; v++) dots[v].add(quad, strip.codes(quad, v), splat_word(x.quads[quad]));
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
      UNROLLED for (int v = 0; v < kStripVectors; v++) dots[v].add(quad, codes[quad][v], splat_word(x.quads[quad]));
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
  const FloatType type = panel.format.type;
  const long last_block = panel.format.inputs / kBlockInputs - 1;
  long prefetched_rows = 0;
  RowsStream stream(panel.data);
  for_each_block<C>(panel, [&](auto adds_bias, const uint8_t* group, const uint8_t* block, long index) ALWAYS_INLINE {
    // Two rows a block, towards the end.
    for (; prefetched_rows < count - 2 * (last_block - index); prefetched_rows++)
      prefetch_outputs(panel, rows + prefetched_rows, 1);
    for (int first = 0; first < kPanelVectors; first += kStripVectors)
      add_strip(Strip<C, adds_bias(), kStripVectors>(type, group, block, first), rows, count, index, &totals[0][first],
                stream, block + Block<C::kBits>::kBytes / kPanelVectors * (first + kStripVectors));
  });
  write_tile(panel, rows, count, totals);
}
