"""The HTTP endpoint: each API translates to the same Request and events."""
