// Rows of activations times packed weights, shared out as one task for each panel and block of rows.
#pragma once

#include "tiles.h"

// The activations that one task takes past a panel. They should stay in the L2 cache for the next panel.
constexpr long kTaskActivationBytes = 256 * 1024;
// From this many rows up, it pays to unpack a panel first.
constexpr long kUnpackedRows = 17;
// Unpacking inside a tile takes registers from its sums.
constexpr int kPackedTileRows = 4;

template <class Blocks, int Tallest>
void multiply_blocks(const Panel& panel, const Row* rows, long count) {
  for_each_tile<Tallest>(count, [&](long first, auto height) {
    constexpr int kHeight = height();
    if constexpr (Blocks::D::kInputsPerLane == 2)
      if (panel.format.group_size > kBlockInputs)
        return quantized_tile<Blocks, kHeight, 2>(panel, rows + first);
    quantized_tile<Blocks, kHeight, 1>(panel, rows + first);
  });
}

// `spare` is null, or has room for the unpacked panel.
inline void multiply_panel(const Panel& panel, const Row* rows, long count, uint8_t* spare) {
  if (!panel.format.bits)
    return with_type(panel.format.type, [&](auto type) {
      for_each_tile(
          count, [&](long first, auto height) { float_tile<decltype(type), height()>(panel, rows + first); });
    });
  with_bits(panel.format.bits, [&](auto bits) {
    constexpr int kBits = bits();
    if (spare)
      return multiply_blocks<UnpackedBlocks<Dot<kBits>>, kTileRows>(unpack<kBits>(panel, spare), rows, count);
    multiply_blocks<PackedBlocks<kBits>, kPackedTileRows>(panel, rows, count);
  });
}

// What a format asks of the activations and of each thread.
struct Preparation {
  void (*round)(const Format&, const float* x, uint8_t* row) = nullptr;  // Null for unquantised weights.
  long input_bytes, spare_bytes = 0;

  Preparation(const Format& format, long rows) : input_bytes(format.inputs * sizeof(float)) {
    with_bits(format.bits, [&](auto bits) {
      using D = Dot<bits()>;
      round = round_row<D::kInputsPerLane>;
      input_bytes = ActivationLayout(format, D::kInputsPerLane).row_bytes;
      if (rows >= kUnpackedRows) spare_bytes = UnpackedBlocks<D>::panel_bytes(format);
    });
  }
};

void linear(Workspace& workspace, const LinearArgs& args) {
  const Format format = args.weights.format;
  const Preparation needs(format, args.rows);
  const long table_bytes = round_up(args.rows * sizeof(Row), kCacheLineBytes);
  const long rounded_bytes = needs.round ? args.rows * needs.input_bytes : 0;
  uint8_t* scratch =
      workspace.scratch(table_bytes + rounded_bytes + workspace.pool.threads() * needs.spare_bytes);
  uint8_t *rounded = scratch + table_bytes, *spares = rounded + rounded_bytes;

  if (needs.round)
    for_each_row(workspace, args.rows, format.inputs, [&](long row) {
      needs.round(format, args.x + row * format.inputs, rounded + row * needs.input_bytes);
    });
  const uint8_t* inputs = needs.round ? rounded : reinterpret_cast<const uint8_t*>(args.x);
  Row* rows = reinterpret_cast<Row*>(scratch);
  for (long row = 0; row < args.rows; row++) {
    const long offset = row * args.out_stride;
    rows[row] = {inputs + row * needs.input_bytes, args.residual ? args.residual + offset : nullptr,
                 args.out + offset};
  }

  const long panels = panel_count(format), stride = panel_bytes(format);
  const long row_blocks = ceil_div(args.rows * needs.input_bytes, kTaskActivationBytes);
  const long task_rows = round_up(ceil_div(args.rows, row_blocks), kTileRows);
  workspace.pool.run(ceil_div(args.rows, task_rows) * panels, [=](long task, int thread) {
    const long first = task / panels * task_rows, index = task % panels;
    const Panel panel = {format, args.weights.data + index * stride, args.bias, index * kPanelWidth};
    multiply_panel(panel, rows + first, smaller(task_rows, args.rows - first),
                   needs.spare_bytes ? spares + thread * needs.spare_bytes : nullptr);
  });
}
