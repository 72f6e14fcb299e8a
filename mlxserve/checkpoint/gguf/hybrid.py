"""The recurrent layers of Qwen's hybrid models, which GGUF describes in the terms of Mamba."""

from collections.abc import Mapping

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.hybrid import DeltaShape, HybridConfig, checked


def read_hybrid(
    fields: Fields, arch: str, tensors: Mapping[str, TensorEntry], layers: int, head_size: int
) -> HybridConfig:
    value_heads = fields.count(f"{arch}.ssm.time_step_rank")
    value_size, rest = divmod(fields.count(f"{arch}.ssm.inner_size"), value_heads)
    if rest:
        raise fields.invalid(f"{arch}.ssm.inner_size", f"a multiple of the {value_heads} value heads")
    shape = DeltaShape(
        key_heads=fields.count(f"{arch}.ssm.group_count"),
        value_heads=value_heads,
        key_size=fields.count(f"{arch}.ssm.state_size"),
        value_size=value_size,
        taps=fields.count(f"{arch}.ssm.conv_kernel"),
    )
    # The metadata has said which layers these are in several ways, and the first files not at all.
    recurrent = frozenset(layer for layer in range(layers) if f"blk.{layer}.ssm_conv1d.weight" in tensors)
    rotary_size = fields.count(f"{arch}.rope.dimension_count", head_size)
    # Ollama labels a Qwen3-Next that it imports as Qwen3.5, but leaves its tensors as they were.
    is_next = arch == "qwen3next" or any(name.endswith(".ssm_ba.weight") for name in tensors)
    is_tiled = fields.flag(f"{arch}.ssm.v_head_reordered", not is_next)
    return checked(fields, HybridConfig(shape, recurrent, rotary_size, is_tiled), layers, head_size)
