"""Describes gpt-oss, which has attention sinks, a sliding window in every other layer, and biased experts."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import Activation, AttentionConfig, LayerSpec, MoeConfig

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_ACTIVATION = Activation(slope=1.702, limit=7.0, up_offset=1.0)
_PERIOD = 2
# The Metal kernel for larger heads takes no sinks.
_LARGEST_HEAD = 256
# What transformers takes for a key that is left out, where that differs from Llama.
_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
    "attention_bias": True,
}


def _safetensors_name(name: str, stored: Container[str]) -> str:
    """mlx-lm's conversions have a stack for each projection. The maker's files are read as fused experts."""
    layer, found, part = name.partition(".mlp.switch_mlp.")
    if found and f"{layer}.mlp.experts.gate_proj.weight" in stored:
        return f"{layer}.mlp.experts.{part}"
    return name if found else name.replace(".mlp.gate", ".mlp.router")


_RULES = TensorRules(
    safetensors_name=_safetensors_name,
    interleaves_experts=True,
    gguf_names={"self_attn.sinks": "attn_sinks.weight"},
)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    source = JsonConfig(values, origin, _DEFAULTS | dict(values), obeys=("layer_types", "mxfp4"))
    fields = source.fields
    if not (fields.get("rope_scaling") or fields.get("rope_parameters")):  # transformers would make up a YaRN
        raise fields.unsupported("a gpt_oss model without rope_parameters")
    activation = replace(
        _ACTIVATION,
        slope=fields.number("swiglu_alpha", _ACTIVATION.slope),
        limit=fields.number("swiglu_limit", _ACTIVATION.limit),
    )
    moe = replace(source.moe("intermediate_size", normalize=True), activation=activation)
    return source.model("gpt_oss", _layers(fields, source.attention(), source.windows(_PERIOD), moe), _RULES)


def _layers(
    fields: Fields, attention: AttentionConfig, windows: Sequence[int], moe: MoeConfig
) -> list[LayerSpec]:
    if attention.head_size > _LARGEST_HEAD:
        raise fields.unsupported(f"attention sinks with heads of {attention.head_size}")
    return [
        LayerSpec(replace(attention, sinks=True, window_tokens=each), replace(moe, bias=True))
        for each in windows
    ]


def from_gguf(source: "GgufConfig") -> ModelConfig:
    if "blk.0.ffn_gate_up_exps.weight" in source.tensors:
        raise source.fields.unsupported(
            "gpt-oss in Ollama's first layout (ffn_gate_up_exps)",
            "Pull the model again, or use another GGUF file.",
        )
    attention = source.attention(has_windows=True, usual_scaling="yarn")
    if attention.rope.kind == "yarn":  # GGUF has no key for this, which the maker's config sets
        parameters = {**attention.rope.parameters, "truncate": False}
        attention = replace(attention, rope=replace(attention.rope, parameters=parameters))
    windows = source.windows(source.count_layers(), _PERIOD)
    layers = _layers(source.fields, attention, windows, replace(source.moe(), activation=_ACTIVATION))
    rules = _RULES
    if "blk.0.post_attention_norm.weight" in source.tensors:  # Ollama's files have the usual name
        rules = replace(
            rules, gguf_names={**rules.gguf_names, "post_attention_layernorm": "post_attention_norm"}
        )
    return source.model("gpt_oss", layers, rules)


FAMILY = Family(
    model_types=("gpt_oss",),
    from_json=from_json,
    gguf_architectures=("gpt-oss", "gptoss"),
    from_gguf=from_gguf,
    pre_tokenizers={"default": "gpt-4o", "gpt-2": "gpt-4o"},
    fixed_pre_tokenizers={"gptoss": "gpt-4o"},
)
