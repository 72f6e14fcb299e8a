"""Starts, watches and talks to the engine process."""
