// The exponent is never positive, so nothing overflows.
METAL_FUNC float logistic(float x) {
  const float decay = metal::exp(-metal::fabs(x));
  return (x < 0.0f ? decay : 1.0f) / (1.0f + decay);
}
