"""Keeps pages of the prefix cache on disk, so that they outlast the pool and the process."""
