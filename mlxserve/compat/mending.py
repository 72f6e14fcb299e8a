"""Where mlx-lm's classes would refuse or misread a checkpoint that transformers runs."""

from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.foreign.config import ForeignConfig
from mlxserve.compat.rope import mend_rope
from mlxserve.compat.routing import mend_routing, with_ernie_offsets

_LATENT_NORM_EPS = 1e-6  # transformers keeps this whatever the config says


def mended_weights(module: str, weights: dict[str, mx.array]) -> dict[str, mx.array]:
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


def mend_model(model: Any, config: ForeignConfig) -> None:
    """Call this on a model that has been built, before its weights are loaded."""
    mend_rope(model, config)
    mend_routing(model, config.module)
    for path, norm in model.named_modules():
        if config.module == "mamba" and hasattr(norm, "eps"):
            norm.eps = config.values.get("layer_norm_epsilon", norm.eps)
        elif config.module == "glm4_moe_lite" and path.endswith("_a_layernorm"):
            norm.eps = _LATENT_NORM_EPS
    if config.module == "plamo3":
        # Its mask takes in a window and the token itself, and its cache, sized by this, would be one short.
        model.config.window_size += 1
