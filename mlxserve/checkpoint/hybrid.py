"""What Qwen's hybrid models add to a config: recurrent layers, among a few that attend."""

import re
from dataclasses import dataclass

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.layer_spec import DeltaShape

HYBRID_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_SKIPPED_MODULES = re.compile(r"(^|\.)(visual|vision_tower|mtp)\.")
_GGUF_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_MAX_TAPS = 16
_LAYER_TYPES = ("full_attention", "linear_attention")


@dataclass(frozen=True)
class HybridConfig:
    """Its attention layers also gate their output, and rotate only the start of each head."""

    shape: DeltaShape
    recurrent_layers: frozenset[int]
    rotary_size: int
    has_tiled_values: bool = False
    """Whether the file has the first value head of every key first, then the second, and so on."""


def is_skipped(tensor: str, layers: int) -> bool:
    """The vision tower, and the layers that predict further tokens, which GGUF numbers after the others."""
    layer = _GGUF_LAYER.match(tensor)
    return int(layer[1]) >= layers if layer else _SKIPPED_MODULES.search(tensor) is not None


def parse_hybrid(fields: Fields, layers: int, head_size: int, rotary_share: float) -> HybridConfig:
    shape = DeltaShape(
        key_heads=fields.count("linear_num_key_heads"),
        value_heads=fields.count("linear_num_value_heads"),
        key_size=fields.count("linear_key_head_dim"),
        value_size=fields.count("linear_value_head_dim"),
        taps=fields.count("linear_conv_kernel_dim"),
    )
    if not fields.flag("attn_output_gate", True) or fields.flag("attention_bias"):
        raise fields.unsupported("a hybrid model whose attention has biases or no output gate")
    if (gate := fields.get("output_gate_type", "silu")) not in ("silu", "swish"):
        raise fields.unsupported(f"the output gate {gate!r}")
    if (kinds := fields.get("layer_types")) is None:
        interval = fields.count("full_attention_interval", 4)
        recurrent = frozenset(layer for layer in range(layers) if (layer + 1) % interval)
    elif isinstance(kinds, list) and len(kinds) == layers and all(kind in _LAYER_TYPES for kind in kinds):
        recurrent = frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")
    else:
        raise fields.invalid("layer_types", f"{' or '.join(_LAYER_TYPES)} for each of the {layers} layers")
    return checked(fields, HybridConfig(shape, recurrent, int(head_size * rotary_share)), layers, head_size)


def checked(fields: Fields, hybrid: HybridConfig, layers: int, head_size: int) -> HybridConfig:
    shape = hybrid.shape
    needs = {
        "a hybrid model with only one kind of layer": not 0 < len(hybrid.recurrent_layers) < layers,
        f"sharing {shape.key_heads} key heads among {shape.value_heads} value heads": shape.value_heads
        % shape.key_heads,
        f"a convolution over {shape.taps} tokens": not 2 <= shape.taps <= _MAX_TAPS,
        f"rotating {hybrid.rotary_size} of a head's {head_size} elements": hybrid.rotary_size % 2
        or not 0 < hybrid.rotary_size <= head_size,
    }
    for what, needed in needs.items():
        if needed:
            raise fields.unsupported(what)
    return hybrid
