// What each instruction set provides. The kernels trust their arguments:
// calls.h has checked them.
//
// A glossary, with the file that draws or defines each word. Products:
//
//   tile     The part of a product that stays in registers: a few rows by a few vectors.      vector.h
//   Panel    The weights of kPanelWidth neighbouring outputs, for all inputs, as in BLIS.     weights.h
//   group    The inputs that share a scale and a bias.                                        weights.h
//   block    32 inputs of a group. Activations are rounded to bytes a block at a time.        weights.h
//   quad     4 inputs of a block, which one lane of a byte dot product sums.                  weights.h
//   Plane    Some bits of every code in a block. Codes of 3, 5 and 6 bits take two planes.    weights.h
//   Codec    How the codes and scales of a quantised format become numbers.                   weights.h
//   part     The inputs of a block that share a scale: all 32, or each half.                  weights.h
//   superblock  256 inputs of a GGUF type, whose blocks' scales are stored as small factors.  gguf.h
//   Strip    As many outputs of one block as fit the registers, with their scales.            quantized_tiles.h
//
// Attention:
//
//   stripe   The K and V of one KV head for 16 tokens, which lie together in a page.          kv_cache.h
//   Segment  256 tokens of one KV head's context. It gives a partial softmax, like a split    segment.h
//            in flash decoding or a partition in our Metal kernel.
//   Stripes  The addresses of a segment's stripes, found through the page table.              segment.h
//   run      Some queries of one sequence that share a KV head.                               attention.h
//   Piece    One run against one segment: the smallest work that a thread is given.           attention.h
//
// In delta.h, a strip is the 32 columns of a recurrent state that are updated together.
//
// Every standard header that a kernel uses is included here, before any
// instruction set is switched on, so that no function shared between object
// files can contain an instruction that the processor lacks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

#include "thread_pool.h"

namespace mlxserve {

constexpr long kCacheLineBytes = 64;

constexpr long ceil_div(long value, long unit) { return (value + unit - 1) / unit; }
constexpr long round_up(long value, long unit) { return ceil_div(value, unit) * unit; }

enum class FloatType { kFloat32, kFloat16, kBfloat16 };

constexpr long size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// The threads that run an op, and memory that lasts until the next op.
class Workspace {
 public:
  explicit Workspace(int threads) : pool(threads) {}

  uint8_t* scratch(long bytes) {
    if (bytes > scratch_bytes_) {
      release_scratch();
      scratch_.reset(new Line[ceil_div(bytes, kCacheLineBytes)]);
      scratch_bytes_ = bytes;
    }
    return reinterpret_cast<uint8_t*>(scratch_.get());
  }

  // Returns the bytes that were held.
  long release_scratch() {
    const long held = scratch_bytes_;
    scratch_.reset();
    scratch_bytes_ = 0;
    return held;
  }

  ThreadPool pool;

 private:
  struct alignas(kCacheLineBytes) Line {
    uint8_t bytes[kCacheLineBytes];
  };
  std::unique_ptr<Line[]> scratch_;
  long scratch_bytes_ = 0;
};

enum class Coding {
  kAffine,
  kCentred,  // Every bias is -middle_code() * scale, so none is stored.
  kMxfp4,    // Codes are 4-bit floats. A byte of exponent scales each 32.
  kNvfp4,    // The same, with an 8-bit float for each 16.
  // Only GGUF has the rest.
  kLevels,        // Codes of 4 bits choose among a codebook's levels.
  kHalves,        // Centred, with a scale for each half of a block.
  kAffineHalves,  // With a scale and a bias for each half.
  kGrid,          // Indices into a codebook's grid, which expand to kHalves with codes of 7 bits.
};

constexpr bool has_biases(Coding coding) { return coding == Coding::kAffine || coding == Coding::kAffineHalves; }

constexpr long kSuperInputs = 256;

// One of GGUF's block types. metal_kernels/gguf_blocks.h has their layouts.
struct GgufType {
  int id;
  Coding coding;
  int bits, inputs, bytes;
  int odd_half_at;        // Where the float16 lies that fills no word, if there is one.
  int first_header_word;  // The words with scales begin here, and may go on at the block's start.

  constexpr long header_bytes() const { return coding == Coding::kGrid ? bytes : bytes - inputs * bits / 8; }
};

constexpr GgufType kGgufTypes[] = {
    {2, Coding::kCentred, 4, 32, 18, 0, 0},          // Q4_0
    {3, Coding::kAffine, 4, 32, 20, 0, 0},           // Q4_1
    {6, Coding::kCentred, 5, 32, 22, 0, 0},          // Q5_0
    {7, Coding::kAffine, 5, 32, 24, 0, 0},           // Q5_1
    {8, Coding::kCentred, 8, 32, 34, 0, 0},          // Q8_0
    {10, Coding::kAffineHalves, 2, 256, 84, 0, 20},  // Q2_K
    {11, Coding::kHalves, 3, 256, 110, 108, 24},     // Q3_K
    {12, Coding::kAffine, 4, 256, 144, 0, 0},        // Q4_K
    {13, Coding::kAffine, 5, 256, 176, 0, 0},        // Q5_K
    {14, Coding::kHalves, 6, 256, 210, 208, 48},     // Q6_K
    {16, Coding::kGrid, 8, 256, 66, 0, 0},           // IQ2_XXS
    {17, Coding::kGrid, 8, 256, 74, 0, 0},           // IQ2_XS
    {18, Coding::kGrid, 8, 256, 98, 0, 0},           // IQ3_XXS
    {19, Coding::kGrid, 8, 256, 50, 0, 0},           // IQ1_S
    {20, Coding::kLevels, 4, 32, 18, 0, 0},          // IQ4_NL
    {21, Coding::kGrid, 8, 256, 110, 0, 0},          // IQ3_S
    {22, Coding::kGrid, 8, 256, 82, 0, 0},           // IQ2_S
    {23, Coding::kLevels, 4, 256, 136, 0, 0},        // IQ4_XS
    {29, Coding::kGrid, 8, 256, 56, 0, 0},           // IQ1_M
};

constexpr const GgufType* find_gguf_type(long id) {
  for (const GgufType& type : kGgufTypes)
    if (type.id == id) return &type;
  return nullptr;
}

// The tables of one of GGUF's IQ types. They come from Python, at run time.
struct Codebook {
  static constexpr long kLevels = 16, kEntries = 2048;

  alignas(16) uint8_t levels[kLevels];  // Each plus the format's middle_code().
  uint32_t grid[kEntries];
};

// Twice the largest 4-bit float. Doubled, all of them are whole numbers.
constexpr int kFp4Middle = 12;

struct Format {
  long outputs, inputs;
  long bits, group_size;  // Both 0 when unquantised.
  FloatType type;         // Of the scales and biases, or of unquantised weights. FP4's scales are bytes.
  Coding coding;
  const GgufType* gguf = nullptr;  // With it, `type` is that of the scales as a tile meets them.
  const Codebook* codebook = nullptr;

  bool has_biases() const { return mlxserve::has_biases(coding); }
  bool has_superblocks() const { return gguf && gguf->inputs == kSuperInputs; }
  bool is_fp4() const { return coding == Coding::kMxfp4 || coding == Coding::kNvfp4; }
  long middle_code() const {
    return is_fp4() ? kFp4Middle : coding == Coding::kLevels ? 128 : coding == Coding::kGrid ? 64 : 1L << bits >> 1;
  }
  long groups() const { return bits && !gguf ? inputs / group_size : 0; }
  long weight_row_bytes() const {
    return gguf ? inputs / gguf->inputs * gguf->bytes : bits ? inputs * bits / 8 : inputs * size_of(type);
  }
  long scale_row_bytes() const { return groups() * (is_fp4() ? 1 : size_of(type)); }
};

// MLX's layout: row after row, in three arrays, or GGUF's in the first. Those that the format lacks are null.
struct Matrix {
  Format format;
  uint8_t *weight, *scales, *biases;
};

// The layout of weights.h.
struct Packed {
  Format format;
  uint8_t* data;
};

struct LinearArgs {
  Packed weights;
  const float* bias;  // May be null.
  const float* x;
  const float* residual;  // May be null. Laid out like `out`.
  float* out;
  long rows, out_stride;
};

struct RouteArgs {
  const float* logits;
  long tokens, expert_count, top_k;
  bool normalize;
  const float* scales;  // May be null. One for each expert, which multiplies its weight.
  int32_t* experts;
  float* weights;
};

struct SigmoidRule {
  const float* bias;
  long groups, top_groups;
  float scale;
};

struct NormArgs {
  const float *x, *weight;
  const float* residual;  // May be null.
  float eps, factor;
  long rows, width;
  float* out;
};

struct LayerNormArgs {
  const float *x, *weight, *bias;
  float eps;
  long rows, width;
  float* out;
};

struct GeluArgs {
  const float* x;
  bool is_exact;  // If not, it is the approximation by tanh.
  long rows, width;
  float* out;
};

// As Activation in mlxserve/checkpoint/layer_spec.py.
struct Activation {
  float slope, cubic, limit, up_offset;
};

struct SwigluArgs {
  Activation activation;
  const float *gates, *ups;
  long rows, width, stride;
  float* out;
};

// In place of an expert that another rank holds. The pair's outputs are zero.
constexpr int32_t kElsewhere = -1;

struct ExpertLinearArgs {
  Packed weights;  // The first expert's. The others follow it.
  long expert_count;
  const float* bias;       // May be null. A row for each expert.
  const int32_t* experts;  // One for each pair of a token and a chosen expert.
  long pairs, pairs_per_input;
  const float* x;
  float* out;
  long out_stride;
};

struct CombineArgs {
  const float *outputs, *weights;
  const float* residual;  // May be null.
  float* out;
  long tokens, top_k, width;
};

// Positions `start` to `start + count - 1` of a sequence, whose page table
// begins at `first_page`.
struct Span {
  int32_t start, count, first_page;
  int32_t sees_ahead;  // Whether each of its tokens also attends to the later ones in it.

  long visible_tokens(long token) const { return start + (sees_ahead ? count : token + 1); }
};

// Tokens that lie together in a page. See kv_cache.h.
constexpr long kStripeTokens = 16;

struct AttentionShape {
  long query_heads, kv_heads, head_size, page_tokens;
  FloatType kv_type;
  bool int8_kv;        // Then kv_type means nothing.
  long window_tokens;  // 0 for none.
  long latent_size;    // If not 0, a value is this many first elements of its key, and RoPE turns the rest.
  bool has_own_kv;     // If not, the rows are queries alone, and another layer has filled the cache.

  long group() const { return query_heads / kv_heads; }
  long value_size() const { return latent_size ? latent_size : head_size; }
  long rotary_size() const { return head_size - latent_size; }
  // Of one KV head and token.
  long stored_elements() const { return latent_size ? head_size : 2 * head_size; }
  long token_bytes() const {
    return int8_kv ? stored_elements() + 2 * sizeof(float) : stored_elements() * size_of(kv_type);
  }
  long qkv_width() const { return query_heads * head_size + has_own_kv * kv_heads * stored_elements(); }
  long stripe_bytes() const { return kStripeTokens * token_bytes(); }
  long page_bytes() const { return kv_heads * page_tokens * token_bytes(); }
  long first_visible(long position) const { return window_tokens ? std::max(position + 1 - window_tokens, 0L) : 0; }
};

struct AttentionArgs {
  AttentionShape shape;
  float scale;
  const Span* spans;
  long span_count;
  const int32_t* pages;
  const float* rotations;  // For each row, rotary_size() / 2 cosines and then as many sines.
  uint8_t* cache;
  const float *query_norm, *key_norm;  // Either may be null. Of a latent, the key's covers only the value.
  bool norms_values;
  float eps;
  const float* sinks;  // May be null. One for each query head.
  float *qkv, *out;  // Without `out`, K and V are only stored.
};

struct GateArgs {
  const float *x, *gates;
  const float* residual;  // May be null.
  float* out;
  long rows, width;
  bool per_row;  // Whether a row has one gate, or one for each element.
};

// See delta.h.
constexpr long kDeltaStripValues = 32, kMostTaps = 16;

struct DeltaShape {
  long key_heads, value_heads, key_size, value_size, taps;

  long values() const { return value_heads * value_size; }
  long channels() const { return 2 * key_heads * key_size + values(); }
  long mixed_width() const { return channels() + values() + 2 * value_heads; }
  long head_floats() const { return key_size * round_up(value_size, kDeltaStripValues); }
  long state_floats() const { return value_heads * head_floats() + (taps - 1) * channels(); }
};

struct StateSpan {
  int32_t start, count, slot;
  int32_t drafts;  // This many of the last rows get their outputs, but leave the state as it was.
};

struct DeltaArgs {
  DeltaShape shape;
  const StateSpan* spans;
  long span_count;
  float* states;
  const float *taps, *log_decay, *step_bias, *norm;
  float eps;
  const float* mixed;
  float* out;
};

struct Kernels {
  long (*packed_bytes)(const Format&);
  void (*pack)(Workspace&, const Matrix& from, const Packed& to);
  void (*quantize)(Workspace&, const uint8_t* weights, const Matrix& to);
  void (*embed)(Workspace&, const Packed&, const int32_t* tokens, long rows, float* out);
  void (*linear)(Workspace&, const LinearArgs&);
  void (*rms_norm)(Workspace&, const NormArgs&);
  void (*swiglu)(Workspace&, const SwigluArgs&);
  void (*route)(Workspace&, const RouteArgs&);
  void (*route_sigmoid)(Workspace&, const RouteArgs&, const SigmoidRule&);
  void (*expert_linear)(Workspace&, const ExpertLinearArgs&);
  void (*combine)(Workspace&, const CombineArgs&);
  void (*attention)(Workspace&, const AttentionArgs&);
  long (*attention_depth_bytes)(const AttentionShape&, long context_tokens, int threads);
  void (*sigmoid_gate)(Workspace&, const GateArgs&);
  void (*gated_delta)(Workspace&, const DeltaArgs&);
  void (*layer_norm)(Workspace&, const LayerNormArgs&);
  void (*gelu)(Workspace&, const GeluArgs&);
};

extern const Kernels kAvx512VnniKernels, kAvx512BwKernels, kAvx2Kernels, kNeonKernels;

}  // namespace mlxserve

#define PRAGMA(text) _Pragma(#text)
#define UNROLLED PRAGMA(GCC unroll 16)
#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE

// Functions between these two may use the named processor features.
#if defined(__clang__)
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#define NOT_INLINED __attribute__((noinline))
#else
#define BEGIN_TARGET(features) \
  PRAGMA(GCC push_options)     \
  PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
// With only noinline, GCC 12 takes some loops that fill a buffer to have no effect, and drops their calls.
#define NOT_INLINED __attribute__((noipa))
#endif
