// Multiplies by weights in MLX's affine format, where a weight is scale * code + bias.
//
// A row of codes is read in chunks of two words. The smallest group has 32 codes, so a chunk never crosses one.

#include <metal_simdgroup>

static constant constexpr int LANES = 32;
static constant constexpr int CHUNK_WORDS = 2;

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
template <int BITS, typename Codes, typename Floats>
METAL_FUNC float chunk_product(
    Codes codes, Floats scales, Floats biases, ulong first, int group_shift, const thread float* inputs, float sum) {
  constexpr int PER_WORD = 32 / BITS;
  float dot = 0.0f;
  for (int word = 0; word < CHUNK_WORDS; word++) {
    const uint packed = codes[first / PER_WORD + word];
    for (int i = 0; i < PER_WORD; i++) {
      dot += inputs[word * PER_WORD + i] * float((packed >> (i * BITS)) & ((1u << BITS) - 1u));
    }
  }
  const ulong group = first >> group_shift;
  return static_cast<float>(scales[group]) * dot + static_cast<float>(biases[group]) * sum;
}
