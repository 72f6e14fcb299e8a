"""Short names for repositories."""

import tomllib
from importlib import resources


def aliases() -> dict[str, str]:
    """By their names in lower case."""
    return tomllib.loads(resources.files("mlxserve.configs").joinpath("aliases.toml").read_text("utf-8"))
