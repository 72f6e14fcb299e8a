"""Describes Llama, and the many models that share its architecture, such as SmolVLM's decoder."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import ROPE_OPTIONS, WINDOW_OPTIONS, Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import LayerSpec

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_RULES = TensorRules(gguf_interleaves_rope=True)
_WITH_TOWER = ("idefics3", "smolvlm")
_RULES_WITH_TOWER = replace(_RULES, unused=re.compile(r"(^|\.)(vision_model|connector)\."))
# What transformers takes for the keys that SmolVLM's larger configs leave out.
_DEFAULTS = {"num_attention_heads": 32, "max_position_embeddings": 2048}


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    model_type, inner = values["model_type"], Fields(values, origin).section("text_config")
    if (has_tower := model_type in _WITH_TOWER) and inner.get("model_type", "llama") != "llama":
        raise inner.unsupported(f"{model_type} with a {inner.get('model_type')!s:.40} decoder")
    source = JsonConfig(values, origin, {**_DEFAULTS, **inner.values} if has_tower else None)
    layer = LayerSpec(source.attention(), replace(source.mlp(), bias=source.fields.flag("mlp_bias")))
    return source.model(model_type, [layer] * source.layer_count, _RULES_WITH_TOWER if has_tower else _RULES)


def from_gguf(source: "GgufConfig") -> ModelConfig:
    layer = LayerSpec(source.attention(), source.mlp())
    return source.model("llama", [layer] * source.count_layers(), _RULES)


FAMILY = Family(
    model_types=("llama", *_WITH_TOWER),
    from_json=from_json,
    gguf_architectures=("llama",),
    from_gguf=from_gguf,
    compat_options={"llama": (*ROPE_OPTIONS, *WINDOW_OPTIONS, "rope_traditional")},
)
