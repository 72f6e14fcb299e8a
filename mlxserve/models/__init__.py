"""Holds the one decoder that runs every family, and the encoder, both written against the ops."""
