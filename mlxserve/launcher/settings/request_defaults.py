"""Gathers a model's request defaults: the user's flags over Ollama's Modelfile over the model's own files."""

import contextlib
import logging
import random
from dataclasses import replace
from typing import Any

from mlxserve.catalog.ollama import Modelfile
from mlxserve.checkpoint.text.assets import TextAssets, TextSummary
from mlxserve.checkpoint.text.sampling import (
    CUTOFF_RANGES,
    LLAMA_CPP_PENALTY_WINDOW,
    SAMPLING_RANGES,
    sampling_values,
)
from mlxserve.core.errors import UserError
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.text.defaults import RequestDefaults

logger = logging.getLogger(__name__)


def request_defaults(
    assets: TextAssets | TextSummary, modelfile: Modelfile | None, flags: ServerFlags
) -> RequestDefaults:
    sources = tuple(filter(None, [assets.sampling_source]))
    defaults = RequestDefaults(assets.sampling, sources=sources, **assets.reply_defaults)
    if modelfile:
        defaults = _with_modelfile(defaults, modelfile)
    return replace(
        defaults.overridden(flags.generation_overrides(), "your settings"),
        system_prompt=defaults.system_prompt if flags.system_prompt is None else flags.system_prompt,
        template_variables=flags.template_variables(),
        seeds=None if flags.seed is None else random.Random(flags.seed),
    )


def _with_modelfile(defaults: RequestDefaults, modelfile: Modelfile) -> RequestDefaults:
    values: dict[str, Any] = {}
    unused = list(modelfile.unused_parts)
    for name, value in modelfile.parameters.items():
        if (translated := _ollama_parameter(name, value)) is None:
            unused.append(f"{name} {value!r:.40}")
        else:
            values |= translated
    if modelfile.parameters.get("repeat_last_n") == 0:
        values["repetition_penalty"] = 1.0
    elif values.get("repetition_penalty", 1) != 1:
        values.setdefault("repetition_window", LLAMA_CPP_PENALTY_WINDOW)
    if unused:
        logger.info("These parts of %s's Modelfile do not apply: %s.", modelfile.name, ", ".join(unused))
    return replace(defaults.overridden(values, "Ollama's Modelfile"), system_prompt=modelfile.system_prompt)


def _ollama_parameter(name: str, value: Any) -> dict[str, Any] | None:
    """Return one parameter under our name for it, or None if we lack it or do not take its value."""
    name = "repetition_penalty" if name == "repeat_penalty" else name
    match name, value:
        case "stop", list() if all(isinstance(stop, str) for stop in value):
            return {"stop": tuple(filter(None, value))}
        case "num_predict", int():
            return {"max_tokens": value if value > 0 else None}
        case "seed", int():
            return {"seed": value if value >= 0 else None}
        case "repeat_last_n", int() if value >= -1:
            return {"repetition_window": max(value, 0)}
        case _ if name in SAMPLING_RANGES or name in CUTOFF_RANGES:
            with contextlib.suppress(UserError):
                return sampling_values({name: value}, "Ollama", {**SAMPLING_RANGES, **CUTOFF_RANGES})
    return None
