// Vector helpers, over the little that an instruction set defines:
//
//   kLanes, kPanelVectors     floats in a vector, and vectors across a tile
//   kStripVectors             vectors of outputs whose codes for 32 inputs fit the registers
//   multiply_add              a * b + c, rounded once
//   from_float16, to_float16, widen
//   widen_signed              reads kLanes signed bytes
//   look_up                   replaces each byte, which is below 16, by that entry of a table
//   Dot<Bits>                 add() takes a block's eight quads in order, and adds to each lane of `sums`
//                             the products of its codes, less kCodeOffset, and the activations.
//                             kBoundsPairs asks that two neighbouring activations sum to at most 128.
#pragma once

// A tile is the part of a product that stays in registers: up to kTileRows by kPanelWidth.
constexpr int kTileRows = 6;
constexpr long kPanelWidth = kPanelVectors * kLanes;

template <class T>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// The first `count` floats, then zeros. Any count from kLanes up is a whole vector.
INLINE Floats load_some(const float* from, long count) {
  if (count >= kLanes) return load<Floats>(from);
  float some[kLanes] = {};
  memcpy(some, from, count * sizeof(float));
  return load<Floats>(some);
}

INLINE void store_some(float* to, Floats value, long count) {
  if (count >= kLanes) return store(to, value);
  float some[kLanes];
  store(some, value);
  memcpy(to, some, count * sizeof(float));
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat_word(uint32_t value) { return value + Words{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE Words gather(const uint32_t* table, Words indices) {
  uint32_t entries[kLanes];
  store(entries, indices);
  UNROLLED for (uint32_t& entry : entries) entry = table[entry];
  return load<Words>(entries);
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Both give `b` when either is NaN.
template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Adding this leaves the nearest integer, ties to even, in the low bits of a float below 2^22.
constexpr float kRounder = 12582912.0f;

INLINE Ints nearest(Floats x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

enum class Fold { kSum, kMax };

template <Fold How, class T>
INLINE T combine(T a, T b) {
  return How == Fold::kSum ? a + b : larger(a, b);
}

template <Fold How, class Vector>
INLINE auto fold(Vector x) {
  using Lane = std::decay_t<decltype(x[0])>;
  typedef Lane Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  memcpy(parts, &x, sizeof x);
  Four four = parts[0];
  UNROLLED for (int part = 1; part < kLanes / 4; part++) four = combine<How>(four, parts[part]);
  return combine<How, Lane>(combine<How, Lane>(four[0], four[2]), combine<How, Lane>(four[1], four[3]));
}

// e^x for x <= 0, to float32 accuracy. Results too small for a normal float are 0.
// Several vectors take their steps in turn, which hides the latency of each.
template <int Count>
INLINE void exp_negative(Floats (&x)[Count]) {
  constexpr float kLowest = -87.0f, kLog2E = 1.44269504f;
  // ln 2 in two parts, the first so short that its product with the exponent is exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kTaylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1.0f, 1.0f};
  Floats rounded[Count], rest[Count], series[Count];
  UNROLLED for (int v = 0; v < Count; v++) {
    rounded[v] = multiply_add(x[v], splat(kLog2E), splat(kRounder));
    const Floats exponent = rounded[v] - kRounder;
    rest[v] = multiply_add(exponent, splat(-kLn2Low), multiply_add(exponent, splat(-kLn2High), x[v]));
    series[v] = splat(1 / 5040.0f);
  }
  UNROLLED for (float coefficient : kTaylor)
    UNROLLED for (int v = 0; v < Count; v++) series[v] = multiply_add(series[v], rest[v], splat(coefficient));
  UNROLLED for (int v = 0; v < Count; v++) {
    const Floats power = Floats((Words(rounded[v]) << 23) + Words(splat(1.0f)));
    x[v] = Floats(Ints(series[v] * power) & ~(x[v] < kLowest));
  }
}

INLINE Floats exp_negative(Floats x) {
  Floats one[] = {x};
  exp_negative(one);
  return one[0];
}

// A float type as it lies in memory.
template <FloatType Type>
struct Stored {
  using Element = std::conditional_t<Type == FloatType::kFloat32, uint32_t, uint16_t>;

  static INLINE Floats read(const void* from) {
    if constexpr (Type == FloatType::kFloat32)
      return load<Floats>(from);
    else if constexpr (Type == FloatType::kFloat16)
      return from_float16(load<Shorts>(from));
    else
      return Floats(widen(load<Shorts>(from)) << 16);
  }

  // Rounds to nearest even. float16 saturates, since one infinite key would spoil its whole sequence.
  static INLINE void write(void* to, Floats x) {
    constexpr float kLargestFloat16 = 65504.0f;
    if (Type == FloatType::kFloat32) return store(to, x);
    if (Type == FloatType::kFloat16)
      return store(to, to_float16(smaller(splat(kLargestFloat16), larger(splat(-kLargestFloat16), x))));
    const Words bits = Words(x);
    const Words rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits;
    store(to, __builtin_convertvector(rounded >> 16, Shorts));
  }
};

INLINE Floats read_floats(FloatType type, const void* from) {
  if (type == FloatType::kBfloat16) return Stored<FloatType::kBfloat16>::read(from);
  if (type == FloatType::kFloat16) return Stored<FloatType::kFloat16>::read(from);
  return Stored<FloatType::kFloat32>::read(from);
}

// sums[r][v] += scalars[r][index] * the vector at vectors[v]. Only the shorter side is held in registers,
// which leaves AVX2 enough for the sums.
template <class Type, int Height, int Vectors>
INLINE void add_outer_product(Floats (&sums)[Height][Vectors], const float* const (&scalars)[Height],
                              long index, const void* const (&vectors)[Vectors]) {
  if constexpr (Height < Vectors) {
    Floats held[Height];
    UNROLLED for (int r = 0; r < Height; r++) held[r] = splat(scalars[r][index]);
    UNROLLED for (int v = 0; v < Vectors; v++) {
      const Floats vector = Type::read(vectors[v]);
      UNROLLED for (int r = 0; r < Height; r++) sums[r][v] = multiply_add(held[r], vector, sums[r][v]);
    }
  } else {
    Floats held[Vectors];
    UNROLLED for (int v = 0; v < Vectors; v++) held[v] = Type::read(vectors[v]);
    UNROLLED for (int r = 0; r < Height; r++) {
      const Floats scalar = splat(scalars[r][index]);
      UNROLLED for (int v = 0; v < Vectors; v++) sums[r][v] = multiply_add(scalar, held[v], sums[r][v]);
    }
  }
}

template <int Height, int Vectors>
INLINE void store_tile(const Floats (&sums)[Height][Vectors], float* to, long row_stride) {
  UNROLLED for (int r = 0; r < Height; r++)
    UNROLLED for (int v = 0; v < Vectors; v++) store(to + r * row_stride + v * kLanes, sums[r][v]);
}

// These three turn a run-time value into a compile-time one, and pass it to `body`.
template <class Body>
INLINE void with_type(FloatType type, const Body& body) {
  if (type == FloatType::kBfloat16) return body(Stored<FloatType::kBfloat16>{});
  if (type == FloatType::kFloat16) return body(Stored<FloatType::kFloat16>{});
  body(Stored<FloatType::kFloat32>{});
}

template <int First, int... Rest, class Body>
INLINE void with_one_of(long value, const Body& body) {
  if (value == First) return body(std::integral_constant<int, First>{});
  if constexpr (sizeof...(Rest) > 0) with_one_of<Rest...>(value, body);
}

template <class Body>
INLINE void with_bits(long bits, const Body& body) {
  with_one_of<8, 4, 6, 5, 3, 2>(bits, body);
}

// Calls body(first_row, height) for tiles that cover `rows`, avoiding a wasteful short one at the end.
template <int Tallest = kTileRows, class Body>
INLINE void for_each_tile(long rows, const Body& body) {
  for (long first = 0; first < rows;) {
    const long left = rows - first;
    const long height = left <= Tallest ? left : left < 2 * Tallest ? (left + 1) / 2 : Tallest;
    with_one_of<1, 2, 3, 4, 5, 6>(height, [&](auto known_height) {
      if constexpr (known_height() <= Tallest) body(first, known_height);
    });
    first += height;
  }
}

// Calls body(row) for every row, in tasks large enough to be worth another thread's while.
template <class Body>
void for_each_row(Workspace& workspace, long rows, long width, const Body& body) {
  constexpr long kTaskElements = 8192;
  const long task_rows = ceil_div(kTaskElements, width);
  workspace.pool.run(ceil_div(rows, task_rows), [&](long task, int) {
    for (long row = task * task_rows; row < smaller(rows, (task + 1) * task_rows); row++) body(row);
  });
}
