// Rows of activations times packed weights, shared out as one task for each
// panel and block of rows.
#pragma once

#include "quantized_tiles.h"

// The activations that one task takes past a panel. They should stay in the L2
// cache for the next panel.
constexpr long kTaskActivationBytes = 256 * 1024;

inline void multiply_panel(const Panel& panel, const Row* rows, long count) {
  if (!panel.format.bits)
    return with_type(panel.format.type, [&](auto type) {
      for_each_tile(
          count, [&](long first, auto height) { float_tile<decltype(type), height()>(panel, rows + first); });
    });
  const long height = ceil_div(count, ceil_div(count, kQuantizedTileRows));
  for (long first = 0; first < count; first += height)
    with_codec(panel.format, [&](auto codec) {
      quantized_tile<decltype(codec)>(panel, rows + first, smaller(height, count - first));
    });
}

inline void round_input(const Format& format, const float* x, uint8_t* to) {
  with_codec(format, [&](auto codec) {
    using C = decltype(codec);
    using D = Dot<C::kDotBits>;
    if constexpr (C::kParts == 2)
      round_halves(format, x, reinterpret_cast<RoundedBlock*>(to));
    else
      round_row<D::kBoundsPairs>(format, D::kCodeOffset, x, reinterpret_cast<RoundedBlock*>(to));
  });
}

// One product in the making. It rounds the inputs; the caller then fills
// `rows`, and says which weights each run of them meets. Its tables lie in the
// workspace's scratch:
//
//   rows | row blocks | extra | rounded inputs
class Product {
 public:
  Product(Workspace& workspace, const Format& format, const float* x, long input_rows, long output_rows,
          long extra_bytes = 0)
      : pool_(workspace.pool),
        format_(format),
        input_bytes_(format.bits ? rounded_row_bytes(format) : format.inputs * sizeof(float)) {
    const long rows_bytes = round_up(output_rows * sizeof(Row), kCacheLineBytes);
    const long blocks_bytes = round_up(output_rows * sizeof(RowBlock), kCacheLineBytes);
    const long tables_bytes = rows_bytes + blocks_bytes + round_up(extra_bytes, kCacheLineBytes);
    const long rounded_bytes = format.bits ? input_rows * input_bytes_ : 0;
    uint8_t* scratch = workspace.scratch(tables_bytes + rounded_bytes);
    uint8_t* rounded = scratch + tables_bytes;
    rows = reinterpret_cast<Row*>(scratch);
    blocks_ = reinterpret_cast<RowBlock*>(scratch + rows_bytes);
    extra = scratch + rows_bytes + blocks_bytes;
    inputs_ = format.bits ? rounded : reinterpret_cast<const uint8_t*>(x);
    if (format.bits)
      for_each_row(workspace, input_rows, format.inputs, [&](long row) {
        round_input(format, x + row * format.inputs, rounded + row * input_bytes_);
      });
  }

  const uint8_t* input(long row) const { return inputs_ + row * input_bytes_; }

  void add(const uint8_t* weights, const float* bias, long first_row, long count) {
    const long blocks = ceil_div(count * input_bytes_, kTaskActivationBytes);
    const long block_rows = round_up(ceil_div(count, blocks), kTileRows);
    for (long done = 0; done < count; done += block_rows)
      blocks_[block_count_++] = {weights, bias, rows + first_row + done, smaller(block_rows, count - done)};
  }

  void run() {
    const long panels = panel_count(format_), stride = panel_bytes(format_);
    pool_.run(block_count_ * panels, [=](long task, int thread) {
      const RowBlock& block = blocks_[task / panels];
      const long index = task % panels;
      multiply_panel({format_, block.weights + index * stride, block.bias, index * kPanelWidth}, block.rows,
                     block.count);
    });
  }

  Row* rows;
  uint8_t* extra;

 private:
  struct RowBlock {
    const uint8_t* weights;
    const float* bias;  // May be null.
    const Row* rows;
    long count;
  };

  ThreadPool& pool_;
  const Format format_;
  const long input_bytes_;
  const uint8_t* inputs_;
  RowBlock* blocks_;
  long block_count_ = 0;
};

void linear(Workspace& workspace, const LinearArgs& args) {
  Product product(workspace, args.weights.format, args.x, args.rows, args.rows);
  for (long row = 0; row < args.rows; row++) {
    const long offset = row * args.out_stride;
    product.rows[row] = {product.input(row), args.residual ? args.residual + offset : nullptr,
                         args.out + offset};
  }
  product.add(args.weights.data, args.bias, 0, args.rows);
  product.run();
}
