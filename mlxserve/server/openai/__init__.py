"""Serves OpenAI's chat, completion and embedding APIs, and vLLM's routes for tokens."""
