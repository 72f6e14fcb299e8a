"""Serves HTTP. Every API is translated to the same engine requests, and answered through pipeline.py."""
