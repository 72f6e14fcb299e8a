"""Reads the configs of the models that the compat runner serves on mlx-lm's classes."""
