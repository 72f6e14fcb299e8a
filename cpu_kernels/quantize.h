// Affine quantisation, with the same result as mx.quantize.
#pragma once

#include "vector.h"

constexpr long kLargestGroup = 128;

struct Affine {
  float scale, bias;
};

// The end of the range that is further from zero is exact, and so is zero.
inline Affine choose_affine(float lowest, float highest, float top_code) {
  constexpr float kSmallestScale = 1e-7f;
  const bool from_lowest = fabsf(lowest) > fabsf(highest);
  const float step = larger((highest - lowest) / top_code, kSmallestScale);
  const float scale = from_lowest ? step : -step, edge = from_lowest ? lowest : highest;
  const float steps_to_zero = rintf(edge / scale);
  return steps_to_zero == 0 ? Affine{scale, 0} : Affine{edge / steps_to_zero, edge};
}

// Eight codes fill `Bits` bytes.
template <int Bits>
INLINE void write_codes(const int32_t* codes, long count, uint8_t* to) {
  for (long first = 0; first < count; first += 8, to += Bits) {
    uint64_t stream = 0;
    UNROLLED for (int i = 0; i < 8; i++) stream |= uint64_t(codes[first + i]) << i * Bits;
    memcpy(to, &stream, Bits);
  }
}

template <class Type>
INLINE void write_one(typename Type::Element* to, float value) {
  typename Type::Element lanes[kLanes];
  Type::write(lanes, splat(value));
  *to = lanes[0];
}

template <class Type>
void quantize_group(const uint8_t* weights, const Matrix& to, long group) {
  using Element = typename Type::Element;
  const long size = to.format.group_size, bits = to.format.bits;
  const Element* from = reinterpret_cast<const Element*>(weights) + group * size;
  const float top_code = (1 << bits) - 1;

  Floats lowest = Type::read(from), highest = lowest;
  for (long i = kLanes; i < size; i += kLanes) {
    lowest = smaller(lowest, Type::read(from + i));
    highest = larger(highest, Type::read(from + i));
  }
  const Affine affine = choose_affine(-fold<Fold::kMax>(-lowest), fold<Fold::kMax>(highest), top_code);
  write_one<Type>(reinterpret_cast<Element*>(to.scales) + group, affine.scale);
  write_one<Type>(reinterpret_cast<Element*>(to.biases) + group, affine.bias);

  int32_t codes[kLargestGroup];
  for (long i = 0; i < size; i += kLanes) {
    const Floats steps = (Type::read(from + i) - affine.bias) / affine.scale;
    store(codes + i, nearest(smaller(larger(steps, Floats{}), splat(top_code))));
  }
  with_bits(bits,
            [&](auto known) { write_codes<known()>(codes, size, to.weight + group * size * bits / 8); });
}

void quantize(Workspace& workspace, const uint8_t* weights, const Matrix& to) {
  with_type(to.format.type, [&](auto type) {
    for_each_row(workspace, to.format.outputs * to.format.groups(), to.format.group_size,
                 [&](long group) { quantize_group<decltype(type)>(weights, to, group); });
  });
}
