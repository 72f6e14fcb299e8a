// SwiGLU and its relatives. `rule` holds the four numbers of an Activation: slope, cubic, limit and up_offset.

#include "sigmoid.h"

// The limits are comparisons, since min and max would turn a NaN into a number.
template <typename Pointer>
METAL_FUNC float activate(float gate, float up, Pointer rule) {
  const float limit = rule[2];
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate * logistic((rule[0] + rule[1] * gate * gate) * gate) * (up + rule[3]);
}
