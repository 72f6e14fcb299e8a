"""Serves the dashboard, the page at /. Its files are in `static`, and are sent as they are."""
