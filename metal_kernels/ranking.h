// Finds the highest values of a row one after another, with no sort. A simdgroup works as one.
//
// Of equal values the earlier comes first, and NaN comes last. So whatever a row holds, every index that
// is found lies inside it, and none is found twice.

#include <metal_simdgroup>

static constant constexpr int LANES = 32;
static constant constexpr int NO_INDEX = 0x7fffffff;

// A higher value has a higher key. Key 0 means that nothing was left to find.
struct Ranked {
  uint key;
  int index;
};

METAL_FUNC Ranked ranked_at(uint key, int index) {
  Ranked ranked;
  ranked.key = key;
  ranked.index = index;
  return ranked;
}

METAL_FUNC Ranked above_all() {
  return ranked_at(0xffffffffu, -1);
}

METAL_FUNC uint key_of(float value) {
  const uint bits = as_type<uint>(value);
  const uint magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) {
    return 1u;
  }
  return bits == magnitude ? 0x80000000u + magnitude : 0x80000000u - magnitude;
}

METAL_FUNC Ranked best_of_lanes(Ranked mine) {
  const uint key = simd_max(mine.key);
  return ranked_at(key, simd_min(mine.key == key ? mine.index : int(NO_INDEX)));
}

// The best of row[first] to row[end - 1] that ranks below `previous`. MLX passes a short input in another
// address space, hence the template.
template <typename Pointer>
METAL_FUNC Ranked best_after(Ranked previous, Pointer row, int first, int end, int lane) {
  Ranked best = ranked_at(0u, NO_INDEX);
  for (int index = first + lane; index < end; index += LANES) {
    const uint key = key_of(static_cast<float>(row[index]));
    const bool is_left = key < previous.key || (key == previous.key && index > previous.index);
    if (is_left && key > best.key) {
      best = ranked_at(key, index);
    }
  }
  return best_of_lanes(best);
}
