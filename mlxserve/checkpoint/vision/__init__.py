"""Describes a model's vision tower from its files, without reading any weight."""
