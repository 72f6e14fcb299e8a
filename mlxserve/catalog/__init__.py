"""Finds models by name: on the hub, in its cache, and in the folders of Ollama and LM Studio."""
