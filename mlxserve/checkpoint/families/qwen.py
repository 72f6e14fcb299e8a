"""Describes Qwen2, which has biases on Q, K and V, and Qwen3 and Qwen3-VL, which norm Q and K instead."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import ROPE_OPTIONS, WINDOW_OPTIONS, Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import LayerSpec, MlpConfig, MoeConfig

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_GGUF_TYPES = {
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
}
_RULES = TensorRules()
_RULES_WITH_TOWER = TensorRules(
    unused=re.compile(r"(^|\.)(visual|vision_tower)\."), may_transpose_experts=True
)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    model_type = values["model_type"]
    has_tower = "_vl" in model_type
    source = JsonConfig(
        values, origin, Fields(values, origin).section("text_config").values if has_tower else None
    )
    if model_type == "qwen2":
        attention = replace(source.attention(), qkv_bias=True, output_bias=False)
    else:
        attention = replace(source.attention(None if model_type.endswith("_moe") else 128), qk_norm=True)
    mlps: list[MlpConfig | MoeConfig] = [source.mlp()] * source.layer_count
    if model_type.endswith("_moe"):
        moe = source.moe("moe_intermediate_size", has_tower or source.fields.flag("norm_topk_prob"))
        mlps = sparse_or_dense(source, moe, source.mlp())
    layers = [LayerSpec(attention, mlp) for mlp in mlps]
    return source.model(model_type, layers, _RULES_WITH_TOWER if has_tower else _RULES)


def sparse_or_dense(source: JsonConfig, moe: MoeConfig, dense: MlpConfig) -> list[MlpConfig | MoeConfig]:
    """Return each layer's MLP. A config may leave some layers without experts."""
    dense_layers = set(source.fields.whole_numbers("mlp_only_layers"))
    step = source.fields.count("decoder_sparse_step", 1)
    return [
        dense if index in dense_layers or (index + 1) % step else moe for index in range(source.layer_count)
    ]


def from_gguf(source: "GgufConfig") -> ModelConfig:
    model_type = _GGUF_TYPES[source.architecture]
    attention = replace(source.attention(), qk_norm=model_type != "qwen2")
    mlp: MlpConfig | MoeConfig
    if model_type.endswith("_moe"):
        # Only Ollama's converter records this choice. llama.cpp always normalises.
        mlp = replace(source.moe(), normalize=source.fields.flag(source.key("norm_top_k_prob"), True))
    else:
        mlp = source.mlp()
    return source.model(model_type, [LayerSpec(attention, mlp)] * source.count_layers(), _RULES)


FAMILY = Family(
    model_types=tuple(_GGUF_TYPES.values()),
    from_json=from_json,
    gguf_architectures=tuple(_GGUF_TYPES),
    from_gguf=from_gguf,
    compat_options={
        "qwen2": (*ROPE_OPTIONS, *WINDOW_OPTIONS, "rope_traditional"),
        "qwen3": (*ROPE_OPTIONS, *WINDOW_OPTIONS),
        "qwen3_moe": (*ROPE_OPTIONS, *WINDOW_OPTIONS),
    },
    last_token_embedders=("qwen3",),
)
