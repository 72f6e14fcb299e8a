// A few rows of activations times one panel of weights.
//
// Each output is summed in one fixed order, whatever the tile's height, so a row's result does not depend on
// the other rows of the batch or on the number of threads.
#pragma once

#include "activations.h"
#include "weights.h"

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

// Fetches weights from memory one window ahead of their use. A window is two pages, taken side by side: the
// processor's own prefetcher follows each page by itself, and two streams draw about 15% more than one.
class Stream {
 public:
  static constexpr long kStepBytes = 2 * kCacheLineBytes;

  explicit Stream(const uint8_t* start) : used_(reinterpret_cast<uintptr_t>(start) & -kStepBytes) {}

  INLINE bool is_behind(const uint8_t* at) const { return used_ < reinterpret_cast<uintptr_t>(at); }

  INLINE void step() {
    const uintptr_t line = used_ - used_ % kWindowBytes / 2 + kWindowBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(line));
    __builtin_prefetch(reinterpret_cast<const void*>(line + kWindowBytes / 2));
    used_ += kStepBytes;
  }

  INLINE void reach(const uint8_t* at) {
    while (is_behind(at)) step();
  }

 private:
  static constexpr uintptr_t kWindowBytes = 8192;
  uintptr_t used_;
};

// A tile's outputs are a row apart, which no processor fetches ahead by itself.
INLINE void prefetch_outputs(const Panel& panel, const Row* rows, int height) {
  for (int r = 0; r < height; r++) UNROLLED for (long i = 0; i <= kPanelWidth; i += kCacheLineBytes / sizeof(float)) {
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
  Stream stream(at);
  for (long input = 0; input < panel.format.inputs; input++, at += kPanelVectors * kVectorBytes) {
    stream.reach(at);
    const void* weights[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; v++) weights[v] = at + v * kVectorBytes;
    add_outer_product<Type>(sums, inputs, input, weights);
  }
  // A copy, so that the sums themselves never need an address.
  store_tile(sums, reinterpret_cast<float*>(totals), kPanelWidth);
  write_tile(panel, rows, Height, totals);
}

// The codes of one block for kStripVectors vectors of outputs. They are unpacked once, and stay in registers
// while every row passes by, so a second row costs only its own arithmetic.
constexpr int kStripVectors = 2;
// Their totals stay in the L1 cache.
constexpr long kQuantizedTileRows = 48;

struct GroupScales {
  FloatType type;
  const uint8_t *scales, *biases;
};

template <int Bits, bool AddsBias>
struct Strip {
  Words codes[kBlockQuads][kStripVectors];
  Floats scales[kStripVectors], biases[kStripVectors];

  INLINE Strip(const uint8_t* block, const GroupScales& group, int first_vector) {
    UNROLLED for (int v = 0; v < kStripVectors; v++) {
      const long column = (first_vector + v) * kLanes;
      UNROLLED for (int quad = 0; quad < kBlockQuads; quad++)
        codes[quad][v] = Block<Bits>::template read_quad<Words>(block + column * sizeof(uint32_t), quad);
      scales[v] = read_floats(group.type, group.scales + column * size_of(group.type));
      if (AddsBias) biases[v] = read_floats(group.type, group.biases + column * size_of(group.type));
      if (AddsBias && Dot<Bits>::kCodeOffset) biases[v] = multiply_add(scales[v], splat(Dot<Bits>::kCodeOffset), biases[v]);
    }
  }

  // Codes are multiplied exactly, as integers.
  INLINE void add_quads(const RoundedBlock& x, Dot<Bits>* dots, int first, int end) const {
    UNROLLED for (int quad = first; quad < end; quad++) {
      const Words four = splat_word(x.quads[quad]);
      UNROLLED for (int v = 0; v < kStripVectors; v++) dots[v].add(quad, codes[quad][v], four);
    }
  }

  INLINE void multiply(const RoundedBlock& x, Ints* products) const {
    Dot<Bits> dots[kStripVectors];
    add_quads(x, dots, 0, kBlockQuads);
    UNROLLED for (int v = 0; v < kStripVectors; v++) products[v] = dots[v].sums;
  }

  // total += scale * sum(code * x) + bias * sum(x)
  INLINE void finish(const RoundedBlock& x, const Ints* products, Floats* total) const {
    const Floats scale = splat(x.scale), sum = splat(x.sum);
    UNROLLED for (int v = 0; v < kStripVectors; v++) {
      const Floats product = to_floats(products[v]);
      total[v] = AddsBias ? multiply_add(product * scale, scales[v], multiply_add(biases[v], sum, total[v]))
                          : multiply_add(multiply_add(product, scale, sum), scales[v], total[v]);
    }
  }
};

template <int Bits, bool AddsBias>
INLINE void add_strip(const uint8_t* block, const GroupScales& group, int first_vector, const Row* rows, long count,
                      long block_index, Floats (*totals)[kPanelVectors], Stream& stream, const uint8_t* end) {
  const Strip<Bits, AddsBias> strip(block, group, first_vector);
  // Fetching is spread over the rows, so that memory is busy while they are.
  stream.reach(end - count * Stream::kStepBytes);
  // A row is finished while the next is multiplied: by itself, each is too long a chain of latencies.
  Floats* total = totals[0] + first_vector;
  const auto input = [&](const Row* row) { return reinterpret_cast<const RoundedBlock*>(row->input) + block_index; };
  const RoundedBlock* x = input(rows);
  Ints products[kStripVectors];
  strip.multiply(*x, products);
  for (const Row* row = rows + 1; row != rows + count; row++, total += kPanelVectors) {
    if (stream.is_behind(end)) stream.step();
    const RoundedBlock* next = input(row);
    Dot<Bits> dots[kStripVectors];
    strip.add_quads(*next, dots, 0, kBlockQuads / 2);
    strip.finish(*x, products, total);
    strip.add_quads(*next, dots, kBlockQuads / 2, kBlockQuads);
    UNROLLED for (int v = 0; v < kStripVectors; v++) products[v] = dots[v].sums;
    x = next;
  }
  strip.finish(*x, products, total);
}

template <int Bits>
void quantized_tile(const Panel& panel, const Row* rows, long count) {
  const Format format = panel.format;
  const long scales_bytes = kPanelWidth * size_of(format.type), group_blocks = format.group_size / kBlockInputs;
  const long blocks = format.inputs / kBlockInputs;
  Floats totals[kQuantizedTileRows][kPanelVectors];
  for (long r = 0; r < count; r++)
    UNROLLED for (Floats& total : totals[r]) total = Floats{};
  const uint8_t* at = panel.data;
  Stream stream(at);
  for (long block = 0, prefetched_rows = 0; block < blocks;) {
    const GroupScales group = {format.type, at, at + scales_bytes};
    at += format.centred ? scales_bytes : 2 * scales_bytes;
    for (const long end = block + group_blocks; block < end; block++, at += Block<Bits>::kBytes) {
      // Two rows a block, towards the end.
      for (; prefetched_rows < count - 2 * (blocks - 1 - block); prefetched_rows++)
        prefetch_outputs(panel, rows + prefetched_rows, 1);
      for (int first = 0; first < kPanelVectors; first += kStripVectors) {
        const uint8_t* used = at + Block<Bits>::kBytes / kPanelVectors * (first + kStripVectors);
        if (format.centred || block + 1 < end)
          add_strip<Bits, false>(at, group, first, rows, count, block, totals, stream, used);
        else
          add_strip<Bits, true>(at, group, first, rows, count, block, totals, stream, used);
      }
    }
  }
  write_tile(panel, rows, count, totals);
}
