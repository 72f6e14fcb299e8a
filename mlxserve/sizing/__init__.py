"""Counts the bytes that a model will need, from its headers and without MLX."""
