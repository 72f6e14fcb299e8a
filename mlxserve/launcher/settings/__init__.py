"""Reads a server's settings from flags, variables and config files."""
