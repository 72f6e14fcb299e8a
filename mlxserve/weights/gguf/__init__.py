"""Converts a GGUF file's tensors to MLX's format."""
