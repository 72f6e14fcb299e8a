"""The model to run when none is named."""

import tomllib
from importlib import resources

from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size, parse_size


def default_model(is_gpu: bool, limit_bytes: int) -> str:
    table = tomllib.loads(resources.files("mlxserve.configs").joinpath("defaults.toml").read_text("utf-8"))
    candidates = table["gpu" if is_gpu else "cpu"]
    for candidate in candidates:
        if parse_size(candidate["needs"]) <= limit_bytes:
            return str(candidate["model"])
    raise UserError(
        f"No default model fits in {format_size(limit_bytes)}; the smallest needs {candidates[-1]['needs']}. "
        "Name a smaller one, as in `mlxserve run HuggingFaceTB/SmolLM2-135M-Instruct`."
    )
