"""Finds a model's files and describes them, without MLX, for both processes."""
