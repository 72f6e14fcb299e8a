"""Describes Qwen3-Next and Qwen3.5, whose layers are mostly recurrent.

The few that attend gate their output, and rotate only the start of each head.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import Family
from mlxserve.checkpoint.families.qwen import sparse_or_dense
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import AttentionConfig, DeltaShape, LayerSpec, MlpConfig, MoeConfig

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_GGUF_TYPES = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
_LAYER_TYPES = ("full_attention", "linear_attention")
_MAX_TAPS = 16
_GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_RULES = TensorRules(
    unused=re.compile(r"(^|\.)(visual|vision_tower|mtp)\."),
    centred_norms=re.compile(r"(layernorm|[qk]_norm|^model\.norm|pre_fc_norm_\w+)\.weight$"),
    gguf_names=_GGUF_NAMES,
)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    source = JsonConfig(values, origin, Fields(values, origin).section("text_config").values or None)
    fields, model_type = source.fields, values["model_type"].removesuffix("_text")
    attention = source.attention(usual_head_size=256, usual_rotary_share=0.25)
    if not fields.flag("attn_output_gate", True) or attention.qkv_bias:
        raise fields.unsupported("a hybrid model whose attention has biases or no output gate")
    if (gate := fields.get("output_gate_type", "silu")) not in ("silu", "swish"):
        raise fields.unsupported(f"the output gate {gate!r}")
    shape = DeltaShape(
        key_heads=fields.count("linear_num_key_heads"),
        value_heads=fields.count("linear_num_value_heads"),
        key_size=fields.count("linear_key_head_dim"),
        value_size=fields.count("linear_value_head_dim"),
        taps=fields.count("linear_conv_kernel_dim"),
    )
    mixers = _mixers(fields, attention, shape, _recurrent_layers(fields, source.layer_count))
    rules = replace(_RULES, joins_recurrent_inputs=model_type == "qwen3_next")
    return _with_mtp(source.model(model_type, map(LayerSpec, mixers, _json_mlps(source, model_type)), rules))


def _recurrent_layers(fields: Fields, count: int) -> list[bool]:
    """Return whether each layer is recurrent."""
    if (kinds := fields.get("layer_types")) is None:
        interval = fields.count("full_attention_interval", 4)
        return [(index + 1) % interval != 0 for index in range(count)]
    if isinstance(kinds, list) and len(kinds) == count and all(kind in _LAYER_TYPES for kind in kinds):
        return [kind == "linear_attention" for kind in kinds]
    raise fields.invalid("layer_types", f"{' or '.join(_LAYER_TYPES)} for each of the {count} layers")


def _json_mlps(source: JsonConfig, model_type: str) -> list[MlpConfig | MoeConfig]:
    if model_type == "qwen3_5":
        return [source.mlp()] * source.layer_count
    fields = source.fields
    normalize = fields.flag("norm_topk_prob", True) or model_type == "qwen3_5_moe"
    moe = source.moe("moe_intermediate_size", normalize)
    moe = replace(moe, shared_width=fields.count("shared_expert_intermediate_size"))
    return sparse_or_dense(source, moe, MlpConfig(fields.count("intermediate_size", moe.width)))


def from_gguf(source: "GgufConfig") -> ModelConfig:
    fields, model_type = source.fields, _GGUF_TYPES[source.architecture]
    layers = range(source.count_layers(may_have_predictors=True))
    mlp: MlpConfig | MoeConfig
    if model_type == "qwen3_5":
        mlp = source.mlp()
    else:
        mlp = replace(source.moe(), shared_width=source.tensor("blk.0.ffn_up_shexp.weight").shape[0])
    # The metadata has said which layers are recurrent in several ways, and the first files not at all.
    recurrent = [f"blk.{index}.ssm_conv1d.weight" in source.tensors for index in layers]
    mixers = _mixers(fields, source.attention(may_rotate_part=True), _gguf_shape(source), recurrent)
    # Ollama labels a Qwen3-Next that it imports as Qwen3.5, but leaves its tensors as they were.
    is_next = model_type == "qwen3_next" or any(name.endswith(".ssm_ba.weight") for name in source.tensors)
    rules = replace(
        _RULES,
        joins_recurrent_inputs=is_next,
        has_tiled_values=fields.flag(source.key("ssm.v_head_reordered"), not is_next),
    )
    return _with_mtp(source.model(model_type, [LayerSpec(mixer, mlp) for mixer in mixers], rules))


def _with_mtp(config: ModelConfig) -> ModelConfig:
    """An MTP head always attends, and has an MLP of the model's kind."""
    return replace(config, mtp_layer=LayerSpec(config.attentions[-1], config.layers[-1].mlp))


def _gguf_shape(source: "GgufConfig") -> DeltaShape:
    """Return the recurrent layers' shape, which GGUF gives in the terms of Mamba."""
    value_heads = source.count("ssm.time_step_rank")
    value_size, rest = divmod(source.count("ssm.inner_size"), value_heads)
    if rest:
        wanted = f"a multiple of the {value_heads} value heads"
        raise source.fields.invalid(source.key("ssm.inner_size"), wanted)
    return DeltaShape(
        key_heads=source.count("ssm.group_count"),
        value_heads=value_heads,
        key_size=source.count("ssm.state_size"),
        value_size=value_size,
        taps=source.count("ssm.conv_kernel"),
    )


def _mixers(
    fields: Fields, attention: AttentionConfig, shape: DeltaShape, recurrent: Sequence[bool]
) -> list[AttentionConfig | DeltaShape]:
    """Return each layer's mixer, or refuse a shape that the kernels lack."""
    rotary_size, head_size = attention.rotary_size, attention.head_size
    if all(recurrent) or not any(recurrent):
        raise fields.unsupported("a hybrid model with only one kind of layer")
    if shape.value_heads % shape.key_heads:
        raise fields.unsupported(f"sharing {shape.key_heads} key heads among {shape.value_heads} value heads")
    if not 2 <= shape.taps <= _MAX_TAPS:
        raise fields.unsupported(f"a convolution over {shape.taps} tokens")
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise fields.unsupported(f"rotating {rotary_size} of a head's {head_size} elements")
    attention = replace(attention, qk_norm=True, output_gate=True)
    return [shape if is_recurrent else attention for is_recurrent in recurrent]


FAMILY = Family(
    model_types=(*_GGUF_TYPES.values(), "qwen3_5_text", "qwen3_5_moe_text"),
    from_json=from_json,
    gguf_architectures=tuple(_GGUF_TYPES),
    from_gguf=from_gguf,
    compat_options=dict.fromkeys(_GGUF_TYPES.values(), ("attention_bias",)),
    mtp_types=("qwen3_5_mtp",),
)
