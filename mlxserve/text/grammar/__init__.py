"""Builds the grammars that hold a reply to a format."""
