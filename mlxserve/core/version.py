"""Holds the version, so that the engine can read it without importing the Python API."""

__version__ = "0.2.0"
