"""Scheduling and accounting, with the standard library only."""
