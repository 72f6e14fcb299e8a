// Rows of activations times packed weights, shared out as one task for each
// panel and block of rows.
#pragma once

#include "tiles.h"

// The activations that one task takes past a panel. They should stay in the L2
// cache for the next panel.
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
  void (*round)(const Format&, const float* x,
                uint8_t* row) = nullptr;  // Null for unquantised weights.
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

// One product in the making. It rounds the inputs; the caller then fills
// `rows`, and says which weights each run of them meets. Its tables lie in the
// workspace's scratch:
//
//   rows | row blocks | extra | rounded inputs | a spare panel for each thread
class Product {
 public:
  Product(Workspace& workspace, const Format& format, const float* x, long input_rows, long output_rows,
          long extra_bytes = 0)
      : pool_(workspace.pool), format_(format), needs_(format, output_rows) {
    const long rows_bytes = round_up(output_rows * sizeof(Row), kCacheLineBytes);
    const long blocks_bytes = round_up(output_rows * sizeof(RowBlock), kCacheLineBytes);
    const long tables_bytes = rows_bytes + blocks_bytes + round_up(extra_bytes, kCacheLineBytes);
    const long rounded_bytes = needs_.round ? input_rows * needs_.input_bytes : 0;
    uint8_t* scratch = workspace.scratch(tables_bytes + rounded_bytes + pool_.threads() * needs_.spare_bytes);
    uint8_t* rounded = scratch + tables_bytes;
    rows = reinterpret_cast<Row*>(scratch);
    blocks_ = reinterpret_cast<RowBlock*>(scratch + rows_bytes);
    extra = scratch + rows_bytes + blocks_bytes;
    spares_ = rounded + rounded_bytes;
    inputs_ = needs_.round ? rounded : reinterpret_cast<const uint8_t*>(x);
    if (needs_.round)
      for_each_row(workspace, input_rows, format.inputs, [&](long row) {
        needs_.round(format, x + row * format.inputs, rounded + row * needs_.input_bytes);
      });
  }

  const uint8_t* input(long row) const { return inputs_ + row * needs_.input_bytes; }

  void add(const uint8_t* weights, long first_row, long count) {
    const long blocks = ceil_div(count * needs_.input_bytes, kTaskActivationBytes);
    const long block_rows = round_up(ceil_div(count, blocks), kTileRows);
    for (long done = 0; done < count; done += block_rows)
      blocks_[block_count_++] = {weights, rows + first_row + done, smaller(block_rows, count - done)};
  }

  void run(const float* bias) {
    const long panels = panel_count(format_), stride = panel_bytes(format_);
    pool_.run(block_count_ * panels, [=](long task, int thread) {
      const RowBlock& block = blocks_[task / panels];
      const long index = task % panels;
      const bool unpacks = needs_.spare_bytes && block.count >= kUnpackedRows;
      multiply_panel({format_, block.weights + index * stride, bias, index * kPanelWidth}, block.rows,
                     block.count, unpacks ? spares_ + thread * needs_.spare_bytes : nullptr);
    });
  }

  Row* rows;
  uint8_t* extra;

 private:
  struct RowBlock {
    const uint8_t* weights;
    const Row* rows;
    long count;
  };

  ThreadPool& pool_;
  const Format format_;
  const Preparation needs_;
  const uint8_t* inputs_;
  uint8_t* spares_;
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
  product.add(args.weights.data, 0, args.rows);
  product.run(args.bias);
}
