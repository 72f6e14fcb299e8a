"""Reads a checkpoint's tensors into MLX's format."""
