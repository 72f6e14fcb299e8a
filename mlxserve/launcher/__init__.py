"""Builds a running server from its settings. The commands and the Python API both call it."""
