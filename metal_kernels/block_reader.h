// Decodes GGUF's blocks in parts of 16 weights, since no type changes its scale within one.
//
//   weight    bytes  [outputs, the blocks of a row], with the experts before them if IS_GATHERED
//   codebook  int    16 levels and then a grid, for the IQ types
//
// A block has BLOCK_INPUTS weights in BLOCK_UNITS units. A Unit is a uint if blocks are aligned to one, and else
// a ushort.

#include "gguf_blocks.h"

static constant constexpr int PART = 16;
static constant constexpr int PART_QUADS = PART / 4;
static constant constexpr int LEVELS = 16;

template <typename Pointer>
struct BlockReader {
  typedef uint Word;
  typedef float Float;

  Pointer units;
  const device int* codebook;

  bool has_words() const thread { return sizeof(units[0]) == 4; }
  uint word(int at) const thread {
    return has_words() ? uint(units[at / 4]) : uint(units[at / 2]) | uint(units[at / 2 + 1]) << 16;
  }
  float half_of(uint bits) const thread { return float(as_type<half>(ushort(bits))); }
  float half_at(int at) const thread {
    return half_of(has_words() ? uint(units[at / 4]) >> (at % 4 * 8) : uint(units[at / 2]));
  }
  float number(uint whole) const thread { return float(whole); }
  uint grid(uint index) const thread { return uint(codebook[LEVELS + index]); }
};

// `part` counts from `units`, which is the start of a block.
template <int TYPE, int BLOCK_INPUTS, int BLOCK_UNITS, typename Pointer>
METAL_FUNC void decode_part(Pointer units, int part, const device int* codebook, thread float4* weights) {
  constexpr int BLOCK_PARTS = BLOCK_INPUTS / PART;
  const BlockReader<Pointer> block = {units + part / BLOCK_PARTS * BLOCK_UNITS, codebook};
  const int sub = part % BLOCK_PARTS / 2;
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < PART_QUADS; i++) {
    const auto quad = decode(GgufTag<TYPE>(), block, sub, (part & 1) * PART_QUADS + i);
    MLX_MTL_PRAGMA_UNROLL
    for (int j = 0; j < 4; j++) {
      const uint code = (quad.codes >> (8 * j)) & 255u;
      weights[i][j] = quad.scale * (TYPE >= IQ2_XXS ? float(codebook[code]) : float(code)) + quad.bias;
    }
  }
}
