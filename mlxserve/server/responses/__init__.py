"""Serves OpenAI's Responses API."""
