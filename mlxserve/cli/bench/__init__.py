"""`bench`: measures any OpenAI-compatible endpoint."""
