"""Patches mlx-lm's classes where they would refuse or misread a checkpoint that transformers runs."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import parse_rope
from mlxserve.checkpoint.layer_spec import RopeConfig
from mlxserve.models.rope import inverse_frequencies, score_gain
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.modules import replace_module

_ERNIE_BIAS = ".moe_statics.e_score_correction_bias"

_LATENT_NORM_EPS = 1e-6  # transformers keeps this whatever the config says


def patch_rope(model: Any, config: CompatConfig) -> None:
    """Gives a model the RoPE that its config asks for, where its class ignores the scaling or the base."""
    values = config.text_values
    ropes = {path: each for path, each in model.named_modules() if "rope" in type(each).__name__.lower()}
    if config.module == "glm":  # its class turns the whole of a head, which is right only for GLM-Edge
        for rope in ropes.values():
            rope.dims = int(rope.dims * values.get("partial_rotary_factor", 0.5))
    if config.module == "plamo2":  # its class has MLX's default base
        for rope in ropes.values():
            rope.base = values.get("rope_theta") or rope.base
    if not isinstance(scaling := values.get("rope_scaling"), dict):
        return
    for rope in ropes.values():
        if type(rope).__name__ == "YarnRoPE":
            _patch_yarn(rope, values, scaling)
        elif type(rope).__name__ == "SuScaledRoPE" and "short_factor" in scaling:
            _patch_longrope(rope, config, scaling)
    is_unscaled = all(
        type(each).__name__ == "RoPE" and each.scale == 1 and each.base == values.get("rope_theta")
        for each in ropes.values()
    )
    # Where there are layers with a window, only the family knows which of them are scaled.
    has_windows = "sliding" in str(values.get("layer_types"))
    kind = scaling.get("rope_type", scaling.get("type"))
    if ropes and is_unscaled and not has_windows and kind in ("linear", "yarn", "llama3"):
        fields = Fields(values, config.origin)
        wanted = parse_rope(fields, fields.count("max_position_embeddings"))
        for path, rope in ropes.items():
            replace_module(model, path, _scaled(rope, wanted))


def _scaled(plain: Any, wanted: RopeConfig) -> Any:
    """Returns a module for a class that has no scaling. mlx-lm's for YaRN takes any frequencies and gain."""
    rope = library.module("models.rope_utils").YarnRoPE(plain.dims, plain.traditional)
    rope._freqs = 1 / mx.array(inverse_frequencies(wanted, plain.dims))
    rope.mscale = math.sqrt(score_gain(wanted))
    return rope


def _patch_yarn(rope: Any, values: Mapping[str, Any], scaling: Mapping[str, Any]) -> None:
    """Applies what mlx-lm's YaRN ignores: `attention_factor`, and gpt-oss's `"truncate": false`."""
    rope.mscale = scaling.get("attention_factor") or rope.mscale
    if scaling.get("truncate") is False:
        yarn = RopeConfig(values["rope_theta"], "yarn", scaling)
        rope._freqs = 1 / mx.array(inverse_frequencies(yarn, rope.dims))


def _patch_longrope(rope: Any, config: CompatConfig, scaling: Mapping[str, Any]) -> None:
    """Applies what mlx-lm's LongRoPE ignores: the short factors, `attention_factor` and `factor`."""
    if factor := scaling.get("factor"):
        rope._scale = math.sqrt(
            1 + math.log(max(factor, 1)) / math.log(rope.original_max_position_embeddings)
        )
    own_scale = scaling.get("long_mscale" if config.is_long_context else "short_mscale")
    rope._scale = own_scale or scaling.get("attention_factor") or rope._scale
    if not config.is_long_context:
        rope._freqs = rope._freqs / mx.array(scaling["long_factor"]) * mx.array(scaling["short_factor"])


def patch_routing(model: Any, module: str) -> None:
    """Corrects the routers of Jamba and ERNIE. ERNIE's get one more weight, so call this before loading."""
    for block in (each for each in model.modules() if "switch_mlp" in each):
        if module == "jamba":
            block.__class__ = type("JambaExperts", (type(block),), {"__call__": _jamba_experts})
        elif module == "ernie4_5_moe":
            block.__class__ = type("ErnieExperts", (type(block),), {"__call__": _ernie_experts})
            block.choice_offsets = mx.zeros(block.gate.weight.shape[0])


def with_ernie_offsets(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Keeps the routers' biases, which the class would drop. Conversions by mlx-lm have lost them already."""
    for block in [name.removesuffix(".gate.weight") for name in weights if name.endswith(".mlp.gate.weight")]:
        stored = weights.pop(block + _ERNIE_BIAS, mx.zeros(weights[f"{block}.gate.weight"].shape[0]))
        weights.setdefault(f"{block}.choice_offsets", stored.reshape(-1))
    return weights


def _best(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, kth=count - 1, axis=-1)[..., :count]


def _mixed(block: Any, x: mx.array, experts: mx.array, weights: mx.array) -> Any:
    outputs = block.switch_mlp(x, experts)
    return (outputs * weights[..., None]).sum(axis=-2).astype(outputs.dtype)


def _jamba_experts(block: Any, x: mx.array) -> Any:
    """Jamba does not scale the chosen experts' weights to sum to one."""
    shares = mx.softmax(block.router(x), axis=-1, precise=True)
    experts = _best(shares, block.num_experts_per_tok)
    return _mixed(block, x, experts, mx.take_along_axis(shares, experts, axis=-1))


def _ernie_experts(block: Any, x: mx.array) -> Any:
    """ERNIE's bias decides which experts are chosen, and not their weights."""
    shares = block.gate_act(block.gate(x).astype(mx.float32))
    experts = _best(shares + block.choice_offsets, block.k)
    weights = mx.take_along_axis(shares, experts, axis=-1)
    mixed = _mixed(block, x, experts, weights / mx.maximum(weights.sum(axis=-1, keepdims=True), 1e-12))
    return mixed if block.shared_experts is None else mixed + block.shared_experts(x)


def patched_weights(module: str, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Returns the weights under the names and in the forms that the class expects."""
    if module == "ministral3":
        # MLX reads FP8 as bytes, which this class would multiply by their scale without decoding them.
        for name in [name for name in weights if f"{name}_scale_inv" in weights]:
            weights[name] = mx.from_fp8(weights[name], weights[f"{name}_scale_inv"].dtype)
    if module == "qwen3_vl_moe":
        # The class expects Qwen's [experts, inputs, outputs], and transformers 5 saves the transpose.
        for name in [name for name in weights if name.endswith("experts.gate_up_proj")]:
            down = name.replace("gate_up_proj", "down_proj")
            if weights[name].shape[-1] != 2 * weights[down].shape[1]:
                weights |= {each: weights[each].swapaxes(-1, -2) for each in (name, down)}
    if module == "ernie4_5_moe":
        return with_ernie_offsets(weights)
    if module == "gpt2":
        kept = (name for name in weights if not name.endswith(("masked_bias", "lm_head.weight")))
        return {name.removeprefix("transformer."): weights[name] for name in kept}
    if module == "gpt_oss":
        # Unquantised experts are saved as [experts, inputs, outputs], with no suffix.
        for name in [
            name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            weights[f"{name}.weight"] = mx.contiguous(weights.pop(name).swapaxes(-1, -2))
    return weights


def patch_model(model: Any, config: CompatConfig) -> None:
    """Applies every patch to a model that has been built. Call this before its weights are loaded."""
    patch_rope(model, config)
    patch_routing(model, config.module)
    for path, norm in model.named_modules():
        if config.module == "mamba" and hasattr(norm, "eps"):
            norm.eps = config.values.get("layer_norm_epsilon", norm.eps)
        elif config.module == "glm4_moe_lite" and path.endswith("_a_layernorm"):
            norm.eps = _LATENT_NORM_EPS
    if config.module == "plamo3":
        # Its mask takes in a window and the token itself, and its cache, sized by this, would be one short.
        model.config.window_size += 1
