"""Where mlx-lm's classes would refuse or misread a checkpoint that transformers runs."""

from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.config import RopeConfig
from mlxserve.checkpoint.foreign.config import ForeignConfig
from mlxserve.models.rope import inverse_frequencies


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


def mend_rope(model: Any, config: ForeignConfig) -> None:
    """mlx-lm's YaRN ignores `attention_factor`, and `"truncate": false`, which gpt-oss sets."""
    values = config.text_values
    scaling = values.get("rope_scaling") or {}
    for rope in (each for each in model.modules() if type(each).__name__ == "YarnRoPE"):
        rope.mscale = scaling.get("attention_factor") or rope.mscale
        if scaling.get("truncate") is False:
            yarn = RopeConfig(values["rope_theta"], "yarn", scaling)
            rope._freqs = 1 / mx.array(inverse_frequencies(yarn, rope.dims))
