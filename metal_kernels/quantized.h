// Multiplies by weights in MLX's quantised formats. In the affine one a weight is scale * code + bias. In the
// other two a code is a 4-bit float, and its scale is one byte.
//
// A row of codes is read in chunks of two words, which no group is smaller than.

#include <metal_simdgroup>

static constant constexpr int LANES = 32;
static constant constexpr int CHUNK_WORDS = 2;
// The values of MODE.
static constant constexpr int AFFINE = 0;
static constant constexpr int MXFP4 = 1;

// Returns twice the value of a 4-bit float. Doubled, its eight magnitudes fit a word.
METAL_FUNC float doubled_fp4(uint code) {
  const float magnitude = float((0xc8643210u >> (4u * (code & 7u))) & 15u);
  return (code & 8u) != 0u ? -magnitude : magnitude;
}

// MXFP4's scale is only an exponent. NVFP4's has a sign, 4 bits of exponent and 3 of fraction.
template <int MODE>
METAL_FUNC float fp4_scale(uint bits) {
  if (MODE == MXFP4) {
    return as_type<float>(bits << 23u);
  }
  const uint rest = bits & 127u;
  const float magnitude = rest < 8u ? float(rest) / 512.0f : as_type<float>((rest << 20u) + (120u << 23u));
  return bits == rest ? magnitude : -magnitude;
}

// Loads the inputs that meet one chunk, and returns their sum.
template <int COUNT, typename Pointer>
METAL_FUNC float load_inputs(Pointer from, thread float* to) {
  float sum = 0.0f;
  for (int i = 0; i < COUNT; i++) {
    to[i] = static_cast<float>(from[i]);
    sum += to[i];
  }
  return sum;
}

// The product of those inputs with a chunk. `first` counts codes from the start of the whole array.
template <int BITS, int MODE, typename Codes, typename Floats>
METAL_FUNC float chunk_product(
    Codes codes, Floats scales, Floats biases, ulong first, int group_shift, const thread float* inputs, float sum) {
  constexpr int PER_WORD = 32 / BITS;
  float dot = 0.0f;
  for (int word = 0; word < CHUNK_WORDS; word++) {
    const uint packed = codes[first / PER_WORD + word];
    for (int i = 0; i < PER_WORD; i++) {
      const uint code = (packed >> (i * BITS)) & ((1u << BITS) - 1u);
      dot += inputs[word * PER_WORD + i] * (MODE == AFFINE ? float(code) : doubled_fp4(code));
    }
  }
  const ulong group = first >> group_shift;
  if (MODE != AFFINE) {
    return 0.5f * fp4_scale<MODE>(uint(static_cast<float>(scales[group]))) * dot;
  }
  return static_cast<float>(scales[group]) * dot + static_cast<float>(biases[group]) * sum;
}
