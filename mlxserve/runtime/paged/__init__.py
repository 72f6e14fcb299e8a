"""Runs our own models on the paged KV pool."""
