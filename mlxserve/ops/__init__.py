"""Holds the ops that a model may call, on three back ends: mlx, metal and cpu."""
