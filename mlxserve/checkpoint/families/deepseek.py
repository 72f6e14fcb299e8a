"""Describes DeepSeek-V3 and GLM-4.7-Flash, which have latent attention and a sigmoid router.

Their first layers are dense, and the others add a shared expert with no gate. Their MTP layer is not used.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import ROPE_OPTIONS, Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import (
    AttentionConfig,
    Latent,
    LayerSpec,
    MlpConfig,
    MoeConfig,
    RopeConfig,
    SigmoidRouter,
)

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

# What transformers takes for a key that is left out. A null is not left out.
_SHARED_DEFAULTS: dict[str, Any] = {"n_shared_experts": 1, "norm_topk_prob": True, "rope_interleave": True}
_DEFAULTS = {
    "deepseek_v3": _SHARED_DEFAULTS
    | {
        "q_lora_rank": 1536,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
    },
    "glm4_moe_lite": _SHARED_DEFAULTS
    | {"q_lora_rank": 768, "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5},
}
# transformers does not give the two inner norms the config's.
_LATENT_EPS = 1e-6
_MLP_TYPES = ("dense", "sparse")
_GGUF_SIGMOID = 2
_RULES = TensorRules(
    safetensors_name=lambda name, stored: name.replace(".shared_expert.", ".shared_experts."),
    gguf_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "self_attn.embed_q": "attn_k_b",
        "self_attn.unembed_out": "attn_v_b",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    },
)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    model_type = values["model_type"]
    source = JsonConfig(values, origin, _DEFAULTS[model_type] | dict(values))
    fields, count = source.fields, source.layer_count
    for key, usual in (
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("moe_layer_freq", 1),
        ("attention_bias", False),
    ):
        if fields.get(key, usual) != usual:
            raise fields.unsupported(f"{key} = {fields.get(key)!r:.40}")
    rotated = source.attention(changes={"head_dim": fields.count("qk_rope_head_dim")})
    if rotated.kv_heads != rotated.query_heads:
        raise fields.unsupported("latent attention with fewer KV heads than query heads")
    latent = Latent(
        query_rank=fields.count("q_lora_rank") if fields.get("q_lora_rank") else 0,
        plain_size=fields.count("qk_nope_head_dim"),
        value_size=fields.count("v_head_dim"),
        is_interleaved=fields.flag("rope_interleave"),
        eps=_LATENT_EPS,
    )
    weight = rotated.rope.parameters.get("mscale_all_dim", 0) / 10
    attention = _attention(
        rotated.query_heads, fields.count("kv_lora_rank"), rotated.head_size, latent, rotated.rope, weight
    )
    router = SigmoidRouter(
        fields.number("routed_scaling_factor"), fields.count("n_group", 1), fields.count("topk_group", 1)
    )
    moe = source.moe("moe_intermediate_size", fields.flag("norm_topk_prob"))
    shared = fields.count("n_shared_experts") if fields.get("n_shared_experts") else 0
    layers = _layers(
        attention, source.mlp(), _moe(fields, moe, shared, router), _sparse_layers(fields, model_type, count)
    )
    return source.model(model_type, layers, replace(_RULES, unused=re.compile(rf"^model\.layers\.{count}\.")))


def _sparse_layers(fields: Fields, model_type: str, count: int) -> list[bool]:
    """Return whether each layer has experts."""
    if model_type == "glm4_moe_lite" and (kinds := fields.get("mlp_layer_types")) is not None:
        if (
            not isinstance(kinds, list)
            or len(kinds) != count
            or any(kind not in _MLP_TYPES for kind in kinds)
        ):
            raise fields.invalid("mlp_layer_types", f"dense or sparse for each of the {count} layers")
        return [kind == "sparse" for kind in kinds]
    key = "first_k_dense_replace"
    dense = 0 if fields.get(key) == 0 else fields.count(key, 1)
    return [index >= dense for index in range(count)]


def _attention(
    heads: int, latent_size: int, rotary_size: int, latent: Latent, rope: RopeConfig, yarn_weight: float
) -> AttentionConfig:
    """Here YaRN also sharpens the scores of the elements that do not turn, by the square of its gain."""
    gain = 1 + yarn_weight * math.log(max(rope.parameters.get("factor", 1), 1))
    scale = (latent.plain_size + rotary_size) ** -0.5 * gain**2
    return AttentionConfig(heads, 1, latent_size + rotary_size, rope, latent_size, scale, latent=latent)


def _moe(fields: Fields, moe: MoeConfig, shared_experts: int, router: SigmoidRouter) -> MoeConfig:
    group_size, rest = divmod(moe.experts, router.groups)
    if rest or group_size < 2 or not moe.top_k <= router.top_groups * group_size <= moe.experts:
        raise fields.unsupported(
            f"choosing {moe.top_k} of {moe.experts} experts from {router.top_groups} "
            f"of {router.groups} groups"
        )
    return replace(moe, shared_width=shared_experts * moe.width, shared="plain", sigmoid=router)


def _layers(
    attention: AttentionConfig, dense: MlpConfig, moe: MoeConfig, is_sparse: Sequence[bool]
) -> list[LayerSpec]:
    return [LayerSpec(attention, moe if each else dense) for each in is_sparse]


def from_gguf(source: "GgufConfig") -> ModelConfig:
    """The sizes of heads come from the tensors, since converters have given their keys three meanings."""
    fields, count = source.fields, source.count_layers(may_have_predictors=True)
    is_sparse = [f"blk.{index}.ffn_gate_inp.weight" in source.tensors for index in range(count)]
    # Early files of GLM do not say which kind of router they have, but only this kind has a bias.
    if source.get("expert_gating_func", 0) not in (0, _GGUF_SIGMOID) or not any(
        ".exp_probs_b." in name for name in source.tensors
    ):
        raise fields.unsupported("a deepseek2 model without a biased sigmoid router, such as DeepSeek-V2,")
    if source.get("attention.temperature_scale"):
        raise fields.unsupported("a deepseek2 model that scales its queries by their position")
    heads, rotary_size = source.count("attention.head_count"), source.count("rope.dimension_count")
    query_rank = int(source.optional_number("attention.q_lora_rank") or 0)
    plain_size = (
        source.tensor(f"blk.0.attn_q{'_b' * bool(query_rank)}.weight").shape[0] // heads - rotary_size
    )
    if rotary_size % 2 or plain_size < 1:
        raise fields.invalid(source.key("rope.dimension_count"), "even, and less than the size of a head")
    value_size = source.tensor("blk.0.attn_output.weight").shape[-1] // heads
    rope, weight = source.rope(), source.optional_number("rope.scaling.yarn_log_multiplier") or 0
    if rope.kind == "yarn":
        turns = {
            name: n
            for name in ("beta_fast", "beta_slow")
            if (n := source.optional_number(f"rope.scaling.yarn_{name}"))
        }
        rope = replace(
            rope, parameters={**rope.parameters, **turns, **({"attention_factor": 1} if weight else {})}
        )
    latent = Latent(query_rank, plain_size, value_size, is_interleaved=True, eps=_LATENT_EPS)
    attention = _attention(heads, source.count("attention.kv_lora_rank"), rotary_size, latent, rope, weight)
    moe = replace(source.moe(obeys_scale=True), normalize=fields.flag(source.key("expert_weights_norm")))
    groups = int(source.optional_number("expert_group_count") or 1)
    router = SigmoidRouter(
        source.optional_number("expert_weights_scale") or 1,
        groups,
        int(source.optional_number("expert_group_used_count") or groups),
    )
    moe = _moe(fields, moe, int(source.optional_number("expert_shared_count") or 0), router)
    return source.model(
        "deepseek2",
        _layers(attention, MlpConfig(source.count("feed_forward_length")), moe, is_sparse),
        _RULES,
    )


FAMILY = Family(
    model_types=tuple(_DEFAULTS),
    from_json=from_json,
    gguf_architectures=("deepseek2", "glm4moelite"),
    from_gguf=from_gguf,
    compat_options=dict.fromkeys(_DEFAULTS, (*ROPE_OPTIONS, "moe_layer_freq", "attention_bias")),
    fixed_pre_tokenizers={"glm4moelite": "glm4"},
)
