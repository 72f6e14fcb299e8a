"""Compares each Metal kernel with NumPy, since MLX's own float32 products are less exact on some chips."""
