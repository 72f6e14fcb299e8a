"""Finds a model's default sampling: the values in its own files, or else those that its maker advises."""

import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling

# name: (type, lowest, highest)
Ranges = Mapping[str, tuple[type, float, float]]
SAMPLING_RANGES: Ranges = {
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**31),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
}
CUTOFF_RANGES: Ranges = dict.fromkeys(("typical_p", "epsilon_cutoff", "eta_cutoff"), (float, 0, 1))
"""The rarer ways to cut off unlikely tokens, which a model's generation config may ask for."""
LLAMA_CPP_PENALTY_WINDOW = 64
"""The latest tokens that the repetition penalty looks at in llama.cpp and Ollama, unless told otherwise."""


def sampling_values(
    generation: Mapping[str, Any], origin: str, ranges: Ranges = SAMPLING_RANGES
) -> dict[str, Any]:
    """Check the sampling values in a generation config, and return them by the names of Sampling's fields."""
    values = {}
    for name, (kind, lowest, highest) in ranges.items():
        if (value := generation.get(name)) is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
            raise UserError(f"{origin}: {name} is {value!r}. Set it to a number from {lowest} to {highest}.")
        if name in CUTOFF_RANGES and value in (0, 1):  # transformers leaves it off at either end
            continue
        # GGUF stores float32, in which 0.6 is 0.6000000238.
        values[name] = max(int(value), 0) if kind is int else float(f"{value:.7g}")
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    return values


def default_sampling(
    own_values: Mapping[str, Any], own_source: str, architecture: object, template: str | None
) -> tuple[Sampling, str]:
    """Return a model's sampling and where it is from, which is empty if nothing is known of the model.

    Files that give any value are taken alone, since whoever wrote them may have left out the rest on purpose.
    """
    if own_values:
        return Sampling(**own_values), own_source
    table = tomllib.loads(resources.files("mlxserve.configs").joinpath("sampling.toml").read_text("utf-8"))
    for family in table["family"]:
        has_marks = all(mark in (template or "") for mark in family.get("template", ()))
        if architecture in family["architectures"] and has_marks:
            return Sampling(**family["sampling"]), f"the maker's advice for {family['name']}"
    return Sampling(), ""
