"""Holds the commands that look and change nothing: `plan`, `doctor` and `ps`."""
