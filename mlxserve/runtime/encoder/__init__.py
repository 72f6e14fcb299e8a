"""Serves the encoders, which read each text whole and keep nothing of it."""
