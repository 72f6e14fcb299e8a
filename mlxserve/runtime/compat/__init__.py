"""Runs the architectures that we have no code for, on mlx-lm's classes."""
