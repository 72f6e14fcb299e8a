"""Finds options that change a model's arithmetic, and that mlx-lm's class for it would pass over.

A class cannot be asked what it reads, so its source is searched. Only the options listed here are known.
"""

import re
from collections.abc import Mapping
from typing import Any

from mlxserve.checkpoint.foreign.architectures import source_of

# Each with the value that changes nothing, and the sign of it in a class, which may have it built in.
_OPTIONS = {
    "scale_attn_by_inverse_layer_idx": (False, "inverse_layer_idx"),
    "scale_attn_weights": (True, "scale_attn_weights"),
    "attn_logit_softcapping": (0, "softcap"),
    "final_logit_softcapping": (0, "softcap"),
    "clip_qkv": (0, "clip_qkv"),
    "alibi": (False, "alibi"),
}
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
# By the start of an activation's name, the signs of it in a class.
_ACTIVATIONS = {"silu": "silu|swiglu|SwitchGLU", "gelu": "gelu|geglu", "relu": "relu"}


def ignored_option(module: str, values: Mapping[str, Any]) -> str | None:
    source = source_of(module)
    for key, (neutral, sign) in _OPTIONS.items():
        if values.get(key) not in (None, neutral) and sign not in source:
            return f"{key} = {values[key]!r:.40}"
    scaling = values.get("rope_scaling")
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else None
    if kind not in (None, "default") and not re.search("rope_scaling|rope_parameters", source):
        return f"RoPE scaling of the type {kind!r:.40}"
    for name in (str(values.get(key)) for key in _ACTIVATION_KEYS):
        if (signs := _ACTIVATIONS.get(name[:4])) and not re.search(signs, source, re.IGNORECASE):
            return f"the activation {name!r:.40}"
    return None
