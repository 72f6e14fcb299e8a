"""The `bench` command measures any OpenAI-compatible endpoint."""
