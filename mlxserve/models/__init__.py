"""Holds the one decoder that runs every family, written against the ops."""
