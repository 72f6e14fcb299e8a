"""Reads the model names that ship in configs/: short aliases, and the default model for a machine."""

import functools
import tomllib
from importlib import resources
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size, parse_size


def aliases() -> dict[str, str]:
    """Return the repository of each alias. The aliases are in lower case."""
    return _read_table("aliases.toml")


def alias_target(name: str) -> str | None:
    """Return the repository that `name` stands for. As in Ollama, NAME:latest is NAME."""
    return aliases().get(name.lower().removesuffix(":latest"))


def mtp_head_of(name: str) -> str | None:
    """Return the repository of the MTP head that an alias brings, if it brings one."""
    return _read_table("mtp_heads.toml").get(alias_target(name) or "")


def default_model(is_gpu: bool, limit_bytes: int) -> str:
    """Return the best default model that fits in this much memory."""
    candidates = _read_table("defaults.toml")["gpu" if is_gpu else "cpu"]
    for candidate in candidates:
        if parse_size(candidate["needs"]) <= limit_bytes:
            return str(candidate["model"])
    raise UserError(
        f"No default model fits in {format_size(limit_bytes)}; the smallest needs {candidates[-1]['needs']}. "
        "Name a smaller one, as in `mlxserve run HuggingFaceTB/SmolLM2-135M-Instruct`."
    )


@functools.cache
def _read_table(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files("mlxserve.configs").joinpath(name).read_text("utf-8"))
