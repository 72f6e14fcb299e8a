"""Makes the RoPE modules of mlx-lm's classes scale as transformers does."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.config import RopeConfig, parse_rope
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.foreign.config import ForeignConfig
from mlxserve.compat import library
from mlxserve.compat.modules import replace_module
from mlxserve.models.rope import inverse_frequencies, score_gain


def mend_rope(model: Any, config: ForeignConfig) -> None:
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
            _mend_yarn(rope, values, scaling)
        elif type(rope).__name__ == "SuScaledRoPE" and "short_factor" in scaling:
            _mend_longrope(rope, config, scaling)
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


def _mend_yarn(rope: Any, values: Mapping[str, Any], scaling: Mapping[str, Any]) -> None:
    """mlx-lm's YaRN ignores `attention_factor`, and `"truncate": false`, which gpt-oss sets."""
    rope.mscale = scaling.get("attention_factor") or rope.mscale
    if scaling.get("truncate") is False:
        yarn = RopeConfig(values["rope_theta"], "yarn", scaling)
        rope._freqs = 1 / mx.array(inverse_frequencies(yarn, rope.dims))


def _mend_longrope(rope: Any, config: ForeignConfig, scaling: Mapping[str, Any]) -> None:
    """mlx-lm's LongRoPE always takes the long factors, and ignores `attention_factor` and `factor`."""
    if factor := scaling.get("factor"):
        rope._scale = math.sqrt(
            1 + math.log(max(factor, 1)) / math.log(rope.original_max_position_embeddings)
        )
    own_scale = scaling.get("long_mscale" if config.is_long_context else "short_mscale")
    rope._scale = own_scale or scaling.get("attention_factor") or rope._scale
    if not config.is_long_context:
        rope._freqs = rope._freqs / mx.array(scaling["long_factor"]) * mx.array(scaling["short_factor"])
