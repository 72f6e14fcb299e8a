"""Describes Llama, and the many models that share its architecture."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import ROPE_OPTIONS, WINDOW_OPTIONS, Family
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import LayerSpec

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_RULES = TensorRules(gguf_interleaves_rope=True)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    source = JsonConfig(values, origin)
    layer = LayerSpec(source.attention(), replace(source.mlp(), bias=source.fields.flag("mlp_bias")))
    return source.model("llama", [layer] * source.layer_count, _RULES)


def from_gguf(source: "GgufConfig") -> ModelConfig:
    layer = LayerSpec(source.attention(), source.mlp())
    return source.model("llama", [layer] * source.count_layers(), _RULES)


FAMILY = Family(
    model_types=("llama",),
    from_json=from_json,
    gguf_architectures=("llama",),
    from_gguf=from_gguf,
    compat_options={"llama": (*ROPE_OPTIONS, *WINDOW_OPTIONS, "rope_traditional")},
)
