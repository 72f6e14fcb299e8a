"""Implements the ops on the vector kernels of cpu_kernels/."""
