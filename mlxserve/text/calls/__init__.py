"""The ways in which models write tool calls: how to read each, and how to enforce it."""
