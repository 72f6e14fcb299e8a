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

// The packed weights of kPanelWidth neighbouring outputs.
struct Panel {
  Format format;
  const uint8_t* data;
  const float* bias;  // The matrix's. May be null.
  long first_output;
};

inline bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Fetches weights from memory ahead of their use.
//
// Most processors do best one window ahead. A window is two pages, taken side by side: the processor's own
// prefetcher follows each page by itself, and two streams draw about 15% more than one.
//
// AMD's do better on one stream, far enough ahead to cover a superblock's header, which is read at once. A single
// row waits for nothing but memory, and draws about 15% more if it fetches only into the second-level cache, which
// can have more lines on their way.
template <int StepLines, bool IsSingleRow = false>
class Stream {
 public:
  static constexpr long kStepBytes = StepLines * kCacheLineBytes;

  explicit Stream(const uint8_t* start) : used_(reinterpret_cast<uintptr_t>(start) & -kStepBytes) {}

  INLINE bool is_behind(const uint8_t* at) const { return used_ < reinterpret_cast<uintptr_t>(at); }

  INLINE void step() {
    if (is_amd_) {
      UNROLLED for (long offset = 0; offset < kStepBytes; offset += kCacheLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(used_ + kLeadBytes + offset), 0, IsSingleRow ? 2 : 3);
    } else {
      const uintptr_t line = used_ - used_ % kWindowBytes / 2 + kWindowBytes;
      UNROLLED for (long offset = 0; offset < kStepBytes / 2; offset += kCacheLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(line + offset));
        __builtin_prefetch(reinterpret_cast<const void*>(line + offset + kWindowBytes / 2));
      }
    }
    used_ += kStepBytes;
  }

  INLINE void reach(const uint8_t* at) {
    while (is_behind(at)) step();
  }

 private:
  static constexpr uintptr_t kWindowBytes = 8192;
  const bool is_amd_ = is_amd();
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
NOT_INLINED void write_tile(const Panel& panel, const Row* rows, int height, const Floats (*totals)[kPanelVectors]) {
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
  Stream<4, Height == 1> stream(at);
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
