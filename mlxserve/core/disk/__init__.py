"""The tier of the prefix cache that is on disk."""
