"""Serves Ollama's API, so that its apps work unchanged."""
