"""Describes Qwen2, which has biases on Q, K and V, and Qwen3 and Qwen3-MoE, which norm Q and K instead."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import ROPE_OPTIONS, WINDOW_OPTIONS, Family
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import LayerSpec, MlpConfig, MoeConfig

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_GGUF_TYPES = {"qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_RULES = TensorRules()


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    source, model_type = JsonConfig(values, origin), values["model_type"]
    if model_type == "qwen2":
        attention = replace(source.attention(), qkv_bias=True, output_bias=False)
    else:
        attention = replace(source.attention(128 if model_type == "qwen3" else None), qk_norm=True)
    mlps: list[MlpConfig | MoeConfig] = [source.mlp()] * source.layer_count
    if model_type == "qwen3_moe":
        moe = source.moe("moe_intermediate_size", source.fields.flag("norm_topk_prob"))
        mlps = sparse_or_dense(source, moe, source.mlp())
    return source.model(model_type, [LayerSpec(attention, mlp) for mlp in mlps], _RULES)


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
    if model_type == "qwen3_moe":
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
