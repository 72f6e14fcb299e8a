"""Checks and times the Metal kernels on the Mac that is about to run them."""
