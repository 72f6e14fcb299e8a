"""Implements the ops in plain MLX, as the reference for the other two back ends."""
