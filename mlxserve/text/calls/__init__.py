"""Reads and enforces each of the formats in which models write tool calls."""
