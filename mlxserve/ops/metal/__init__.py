"""Implements the ops on MLX, with our Metal kernels in place of some."""
