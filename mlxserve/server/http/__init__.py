"""Handles what every route shares: access, bodies, errors, streams and connections."""
