// All that happens to a token's heads before attention: the norms of queries and keys if NORMED, RoPE, and
// the packing of keys and values for an int8 pool.
//
// HEAD_SIZE / 8 neighbouring lanes serve one head. Each holds four elements of its first half, and the four
// of its second half that RoPE pairs them with.
//
//   qkv        T      [rows, query heads then K heads then V heads, HEAD_SIZE]
//   rotations  float  [rows, cosines then sines, HEAD_SIZE / 2]
//   queries    T      [rows, query heads, HEAD_SIZE]
//   entries    T      [rows, K heads then V heads, HEAD_SIZE], or for an int8 pool
//              uint   [rows, K heads then V heads, HEAD_SIZE / 4 words of codes and then the scale]

#include <metal_simdgroup>

static constant constexpr int QUAD = 4;
static constant constexpr float LARGEST_CODE = 127.0f;

template <int HEAD_LANES>
METAL_FUNC float head_sum(float x) {
  for (int mask = 1; mask < HEAD_LANES; mask *= 2) {
    x += simd_shuffle_xor(x, ushort(mask));
  }
  return x;
}

template <int HEAD_LANES>
METAL_FUNC float head_max(float x) {
  for (int mask = 1; mask < HEAD_LANES; mask *= 2) {
    x = max(x, simd_shuffle_xor(x, ushort(mask)));
  }
  return x;
}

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

// ---- kernel body ----

constexpr int HEAD_QUADS = HEAD_SIZE / QUAD;
constexpr int HEAD_LANES = HEAD_QUADS / 2;
constexpr int ENTRY_SIZE = IS_INT8 ? HEAD_QUADS + 1 : HEAD_SIZE;

const ulong row = ulong(thread_position_in_grid.y);
const int heads = qkv_shape[1] / HEAD_SIZE;
const int kv_heads = (heads - query_heads) / 2;
const int low_quad = int(thread_position_in_grid.x) % HEAD_LANES;
const int high_quad = low_quad + HEAD_LANES;
// Lanes past the last head still take part in the shuffles.
const int wanted_head = int(thread_position_in_grid.x) / HEAD_LANES;
const int head = min(wanted_head, heads - 1);
const bool is_query = head < query_heads;
const bool is_value = head >= query_heads + kv_heads;

const ulong source = (row * ulong(heads) + ulong(head)) * ulong(HEAD_SIZE);
float4 low = read_quad(qkv + source, low_quad);
float4 high = read_quad(qkv + source, high_quad);

if (NORMED) {
  const float4 squares = low * low + high * high;
  const float total = head_sum<HEAD_LANES>(squares.x + squares.y + squares.z + squares.w);
  const float gain = 1.0f / metal::precise::sqrt(total / float(HEAD_SIZE) + eps);
  if (!is_value) {
    low *= gain * read_quad(is_query ? query_norm : key_norm, low_quad);
    high *= gain * read_quad(is_query ? query_norm : key_norm, high_quad);
  }
}

if (!is_value) {
  const float4 cosines = read_quad(rotations + row * ulong(HEAD_SIZE), low_quad);
  const float4 sines = read_quad(rotations + row * ulong(HEAD_SIZE), high_quad);
  const float4 turned_low = low * cosines - high * sines;
  high = high * cosines + low * sines;
  low = turned_low;
}

float scale = 0.0f;
if (IS_INT8) {
  float largest = 0.0f;
  for (int i = 0; i < QUAD; i++) {
    largest = max(largest, max(metal::fabs(low[i]), metal::fabs(high[i])));
  }
  scale = head_max<HEAD_LANES>(largest) / LARGEST_CODE;
}

if (is_query) {
  const ulong target = (row * ulong(query_heads) + ulong(head)) * ulong(HEAD_SIZE);
  write_quad(queries + target, low_quad, low, scale);
  write_quad(queries + target, high_quad, high, scale);
} else if (wanted_head < heads) {
  const ulong target = (row * ulong(2 * kv_heads) + ulong(head - query_heads)) * ulong(ENTRY_SIZE);
  write_quad(entries + target, low_quad, low, scale);
  write_quad(entries + target, high_quad, high, scale);
  if (low_quad == 0) {
    write_scale(entries + target, HEAD_QUADS, scale);
  }
}
