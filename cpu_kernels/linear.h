// Rows of activations times packed weights.
//
// Each output is summed in one fixed order, whatever the tile's height, so a row's result does not depend on
// the other rows of the batch or on the number of threads.
#pragma once

#include "activations.h"
#include "weights.h"

// How far ahead of a tile its weights are fetched from memory.
constexpr long kPrefetchBytes = 2048;
// The activations that one task takes past a panel. They should stay in the L2 cache for the next panel.
constexpr long kTaskActivationBytes = 256 * 1024;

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
  Floats sums[Height][kPanelVectors] = {};
  const uint8_t* at = panel.data;
  PRAGMA(GCC unroll 2)
  for (long input = 0; input < panel.format.inputs; input++, at += kPanelVectors * kVectorBytes) {
    prefetch_ahead(at, kPanelVectors * kVectorBytes);
    Floats weights[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; v++) weights[v] = Type::read(at + v * kVectorBytes);
    UNROLLED for (int r = 0; r < Height; r++) {
      const Floats x = splat(load<float>(rows[r].input + input * sizeof(float)));
      UNROLLED for (int v = 0; v < kPanelVectors; v++) sums[r][v] = multiply_add(x, weights[v], sums[r][v]);
    }
  }
  Floats totals[Height][kPanelVectors];
  UNROLLED for (int r = 0; r < Height; r++) UNROLLED for (int v = 0; v < kPanelVectors; v++) totals[r][v] = sums[r][v];
  write_tile(panel, rows, Height, totals);
}

// The codes that meet one 32-bit word of activations: a quad, or its even or odd bytes.
template <int Bits>
INLINE Words read_step(const uint8_t* block, int step) {
  typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
  if (Dot<Bits>::kInputsPerLane == 4) return Block<Bits>::template read_quad<Words>(block, step);
  const Pairs quad = Pairs(Block<Bits>::template read_quad<Words>(block, step / 2));
  return Words(step % 2 ? quad >> 8 : quad & 0xff);
}

// Codes are multiplied exactly, as integers. For each group, total += scale * sum(code * x) + bias * sum(x).
template <int Bits, int Height>
void quantized_tile(const Panel& panel, const Row* rows) {
  using D = Dot<Bits>;
  constexpr int kSteps = kBlockInputs / D::kInputsPerLane;
  constexpr bool kScalePerBlock = D::kInputsPerLane == 4;
  const Format format = panel.format;
  const ActivationLayout layout(format, D::kInputsPerLane);
  const long groups = format.groups(), group_blocks = format.group_size / kBlockInputs;
  const long vector_bytes = kLanes * size_of(format.type);
  const uint8_t* at = panel.data;

  Floats totals[Height][kPanelVectors] = {};
  for (long group = 0, block = 0; group < groups; group++) {
    Floats scales[kPanelVectors];
    prefetch_ahead(at, kLineBytes);
    UNROLLED for (int v = 0; v < kPanelVectors; v++) {
      scales[v] = read_floats(format.type, at + v * vector_bytes);
      Floats bias = read_floats(format.type, at + (kPanelVectors + v) * vector_bytes);
      if (D::kCodeOffset) bias = multiply_add(scales[v], splat(D::kCodeOffset), bias);
      UNROLLED for (int r = 0; r < Height; r++) {
        const float sum = load<float>(rows[r].input + layout.sums_offset + group * sizeof(float));
        totals[r][v] = multiply_add(bias, splat(sum), totals[r][v]);
      }
    }
    at += 2 * kPanelVectors * vector_bytes;

    for (const long group_end = block + group_blocks; block < group_end;) {
      const long first_block = block, end = kScalePerBlock ? block + 1 : group_end;
      Ints sums[Height][kPanelVectors] = {};
      do {
        prefetch_ahead(at, Block<Bits>::kBytes);
        UNROLLED for (int step = 0; step < kSteps; step++) {
          Words codes[kPanelVectors];
          UNROLLED for (int v = 0; v < kPanelVectors; v++) codes[v] = read_step<Bits>(at + v * sizeof(Words), step);
          UNROLLED for (int r = 0; r < Height; r++) {
            const Words x = splat_word(load<uint32_t>(rows[r].input + 4 * (block * kSteps + step)));
            UNROLLED for (int v = 0; v < kPanelVectors; v++) sums[r][v] = D::add(sums[r][v], codes[v], x);
          }
        }
        at += Block<Bits>::kBytes;
      } while (++block < end);
      UNROLLED for (int r = 0; r < Height; r++) UNROLLED for (int v = 0; v < kPanelVectors; v++) {
        Floats scale = scales[v];
        if (kScalePerBlock) scale *= load<float>(rows[r].input + layout.scales_offset + first_block * sizeof(float));
        totals[r][v] = multiply_add(to_floats(D::finish(sums[r][v])), scale, totals[r][v]);
      }
    }
  }
  if (!kScalePerBlock)
    for (int r = 0; r < Height; r++)
      for (Floats& total : totals[r]) total *= load<float>(rows[r].input + layout.scales_offset);
  write_tile(panel, rows, Height, totals);
}

inline void multiply_panel(const Panel& panel, const Row* rows, long count) {
  if (panel.format.bits)
    with_bits(panel.format.bits, [&](auto bits) {
      for_each_tile(count, [&](long first, auto height) {
        quantized_tile<decltype(bits)::value, height()>(panel, rows + first);
      });
    });
  else
    with_type(panel.format.type, [&](auto type) {
      for_each_tile(count, [&](long first, auto height) { float_tile<decltype(type), height()>(panel, rows + first); });
    });
}

inline void multiply(Workspace& workspace, const Packed& weights, const float* bias, const Row* rows, long count,
                     long input_bytes) {
  const long panels = panel_count(weights.format), stride = panel_bytes(weights.format);
  const long task_rows = round_up(ceil_div(count, ceil_div(count * input_bytes, kTaskActivationBytes)), kTileRows);
  workspace.pool.run(ceil_div(count, task_rows) * panels, [=](long task, int) {
    const long first = task / panels * task_rows, index = task % panels;
    const Panel panel = {weights.format, weights.data + index * stride, bias, index * kPanelWidth};
    multiply_panel(panel, rows + first, smaller(task_rows, count - first));
  });
}

void linear(Workspace& workspace, const LinearArgs& args) {
  const Format format = args.weights.format;
  const long table_bytes = round_up(args.rows * sizeof(Row), kCacheLineBytes);
  long input_bytes = format.inputs * sizeof(float);
  void (*round)(const Format&, const float*, uint8_t*) = nullptr;
  with_bits(format.bits, [&](auto bits) {
    constexpr int kInputsPerLane = Dot<bits()>::kInputsPerLane;
    input_bytes = ActivationLayout(format, kInputsPerLane).row_bytes;
    round = round_row<kInputsPerLane>;
  });
  uint8_t* scratch = workspace.scratch(table_bytes + (round ? args.rows * input_bytes : 0));
  uint8_t* rounded = scratch + table_bytes;
  if (round)
    for_each_row(workspace, args.rows, format.inputs,
                 [&](long row) { round(format, args.x + row * format.inputs, rounded + row * input_bytes); });

  const uint8_t* inputs = round ? rounded : reinterpret_cast<const uint8_t*>(args.x);
  Row* rows = reinterpret_cast<Row*>(scratch);
  for (long row = 0; row < args.rows; row++) {
    const long offset = row * args.out_stride;
    rows[row] = {inputs + row * input_bytes, args.residual ? args.residual + offset : nullptr, args.out + offset};
  }
  multiply(workspace, args.weights, args.bias, rows, args.rows, input_bytes);
}
