// Reads, rotates and writes quads, which are vectors of four elements. In an int8 pool a quad is one word.

#include <metal_simdgroup>

static constant constexpr int QUAD = 4;
static constant constexpr float LARGEST_CODE = 127.0f;

template <typename T>
METAL_FUNC float4 read_quad(const device T* head, int quad) {
  float4 elements = float4(0.0f);
  for (int i = 0; i < QUAD; i++) {
    elements[i] = static_cast<float>(head[quad * QUAD + i]);
  }
  return elements;
}

template <typename T>
METAL_FUNC void write_quad(device T* head, int quad, float4 elements, float) {
  for (int i = 0; i < QUAD; i++) {
    head[quad * QUAD + i] = static_cast<T>(elements[i]);
  }
}

METAL_FUNC void write_quad(device uint* head, int quad, float4 elements, float scale) {
  uint word = 0u;
  for (int i = 0; i < QUAD; i++) {
    const int code = scale > 0.0f ? int(metal::rint(elements[i] / scale)) : 0;
    word |= (as_type<uint>(code) & 0xffu) << uint(8 * i);
  }
  head[quad] = word;
}

template <typename T>
METAL_FUNC void write_scale(device T*, int, float) {}

METAL_FUNC void write_scale(device uint* head, int word, float scale) {
  head[word] = as_type<uint>(scale);
}

METAL_FUNC float sum_of_squares(float4 x) {
  const float4 squares = x * x;
  return squares.x + squares.y + squares.z + squares.w;
}

METAL_FUNC float largest_of(float4 x) {
  return max(max(metal::fabs(x.x), metal::fabs(x.y)), max(metal::fabs(x.z), metal::fabs(x.w)));
}

// Turns a quad of a head's first half with its partner in the second. `rotation` has cosines and then sines.
METAL_FUNC void turn(thread float4& low, thread float4& high, const device float* rotation, int quad, int half_quads) {
  const float4 cosines = read_quad(rotation, quad);
  const float4 sines = read_quad(rotation, quad + half_quads);
  const float4 turned_low = low * cosines - high * sines;
  high = high * cosines + low * sines;
  low = turned_low;
}
