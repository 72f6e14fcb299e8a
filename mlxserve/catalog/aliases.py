"""Short names for repositories."""

import tomllib
from importlib import resources


def aliases() -> dict[str, str]:
    """By their names in lower case."""
    return tomllib.loads(resources.files("mlxserve.configs").joinpath("aliases.toml").read_text("utf-8"))


def alias_target(name: str) -> str | None:
    """Returns the repository that `name` stands for. As in Ollama, NAME:latest is NAME."""
    return aliases().get(name.lower().removesuffix(":latest"))
