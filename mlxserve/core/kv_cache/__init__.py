"""Allocates the pages of the KV pool, and finds cached prefixes in it."""
