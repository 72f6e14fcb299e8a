"""Chooses which sequences each step advances, and by how many tokens."""
