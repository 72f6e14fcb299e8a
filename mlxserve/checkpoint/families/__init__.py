"""Finds the family of a model. The paged runner knows a family only through its file here.

To add one, write a module here that defines `FAMILY`, and name it in `_MODULES`.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from mlxserve.checkpoint.config import ModelConfig, only_a_head
from mlxserve.checkpoint.families.family import Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import refuse_on_any_runner

_MODULES = ("llama", "qwen", "granite", "qwen_hybrid", "mistral", "gemma", "gpt_oss", "deepseek")

_FAMILIES: list[Family] = [importlib.import_module(f"{__name__}.{name}").FAMILY for name in _MODULES]
BY_MODEL_TYPE = {name: family for family in _FAMILIES for name in family.model_types}
BY_GGUF_ARCHITECTURE = {name: family for family in _FAMILIES for name in family.gguf_architectures}


def is_sidecar_config(values: Mapping[str, Any]) -> bool:
    """Tell whether a config.json belongs to an MTP head that is published apart from its model."""
    return any(values.get("model_type") in family.mtp_types for family in _FAMILIES)


def parse_config(values: Mapping[str, Any], origin: str) -> ModelConfig:
    """Return the model that a config.json describes, or raise UnsupportedError if the decoder lacks it."""
    fields = Fields(values, origin)
    model_type = fields.get("model_type")
    if is_sidecar_config(values):
        raise only_a_head(origin)
    if not isinstance(model_type, str) or model_type not in BY_MODEL_TYPE:
        raise fields.unsupported(
            f"the architecture {model_type!r}", f"Choose a model of one of these: {', '.join(BY_MODEL_TYPE)}."
        )
    refuse_on_any_runner(fields)
    return BY_MODEL_TYPE[model_type].from_json(values, origin)
