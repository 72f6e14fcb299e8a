"""Reads and checks the parts of a request that the APIs share."""
