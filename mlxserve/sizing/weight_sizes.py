"""The size that weights have once loaded, from a table of tensors or from the config alone."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS
from mlxserve.checkpoint.hybrid import DeltaShape, is_skipped
from mlxserve.core.errors import UserError

FP8_LOADED_BITS = 8
_GROUP_SIZES = (64, 32)  # in order of preference
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_FP8, _PACKED = "F8_E4M3", "U32"
_ROUTER = re.compile(r"\.(gate|router|router\.layer|ffn_gate_inp(_shexp)?|shared_expert_gate)\.weight$")
_EXPERTS = re.compile(r"\.(experts|switch_mlp|input_linear|output_linear)\.|_exps\.")
_EMBEDDING = re.compile(r"\.embed_tokens\.|^token_embd\.")
_VOCABULARY = re.compile(rf"{_EMBEDDING.pattern}|^lm_head\.|^output\.")
_KV = re.compile(r"\.([kv]_proj|attn_[kv])\.")
# The small weights of a recurrent layer, which are always held in float32.
_RECURRENT = re.compile(r"\.linear_attn\.(conv1d|norm|A_log|dt_bias)|\.ssm_(conv1d|norm|a$|dt)")

_FP8_MODULES = re.compile(r"_proj(_qkvz?|_z)?$")

_Modules = Iterator[tuple[str, tuple[int, ...]]]


class Stored(NamedTuple):
    """As much of a tensor as its size depends on."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Loading:
    """How the ops in use hold weights."""

    element_bytes: int
    """Of the KV cache, and of the scales that a conversion makes."""
    keeps_float_types: bool
    """The CPU kernels read matrices in their stored type, and vectors as float32. MLX converts both."""
    quantize_bits: int | None


def group_size_for(inputs: int) -> int | None:
    """None for a width that cannot be quantised."""
    return next((size for size in _GROUP_SIZES if inputs % size == 0), None)


def is_redundant(name: str, config: ModelConfig) -> bool:
    tied_head = config.tie_word_embeddings and name.removeprefix("language_model.").startswith("lm_head.")
    is_unused_part = config.hybrid is not None and is_skipped(name, config.layers)
    return tied_head or is_unused_part or name.endswith("rotary_emb.inv_freq")


def quantised_twice(origin: Path) -> UserError:
    return UserError(
        f"{origin} is already quantised, and quantising twice loses more than it needs to. Leave out "
        "--quantize, or start from the unquantised model."
    )


def stored_tensors(config: ModelConfig, tensors: Mapping[str, TensorEntry] | None) -> dict[str, Stored]:
    if tensors is None:
        return dict(_described_tensors(config))
    return {
        name: Stored(entry.dtype, entry.shape)
        for name, entry in tensors.items()
        if not is_redundant(name, config) and not name.endswith(("_scale_inv", ".scale"))
    }


def is_quantised(tensors: Mapping[str, Stored]) -> bool:
    return any(tensor.dtype in (_FP8, _PACKED, *LOADED_FORMATS) for tensor in tensors.values())


def weights_bytes(config: ModelConfig, tensors: Mapping[str, Stored], loading: Loading) -> tuple[int, int]:
    """All of them, and those that decoding one token reads."""
    total = active = 0.0
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * _bytes_per_element(name, tensor, loading)
        size *= _held_share(name, tensor, config)
        total += size
        if config.moe and _EXPERTS.search(name):
            active += size * config.moe.top_k / config.moe.experts
        elif config.tie_word_embeddings or not _EMBEDDING.search(name):
            active += size
    return round(total), round(active)


def _held_share(name: str, tensor: Stored, config: ModelConfig) -> float:
    """How much of a tensor this rank holds."""
    if (shard := config.shard) is None:
        return 1
    if _VOCABULARY.search(name):
        return shard.rank == 0
    if len(tensor.shape) < 2 or _ROUTER.search(re.sub(r"\.(scales|biases)$", ".weight", name)):
        return 1
    if shard.expert_parallel and _EXPERTS.search(name):
        return 1 / shard.ranks
    if name[0].isdigit():  # described by the config, whose sizes are this rank's already
        return 1
    return 1 / (shard.kv_parts if _KV.search(name) else shard.ranks)


def _bytes_per_element(name: str, tensor: Stored, loading: Loading) -> float:
    def affine(bits: int, group_size: int, scale_bytes: int) -> float:
        return bits / 8 + 2 * scale_bytes / group_size

    if tensor.dtype == _PACKED or _RECURRENT.search(name):
        return 4
    if target := LOADED_FORMATS.get(tensor.dtype):
        return affine(target.bits, target.group_size, loading.element_bytes)
    if len(tensor.shape) < 2:
        return 4 if loading.keeps_float_types else loading.element_bytes
    float_bytes, bits = loading.element_bytes, loading.quantize_bits
    if tensor.dtype == _FP8:
        bits = FP8_LOADED_BITS
    elif loading.keeps_float_types:
        float_bytes = _FLOAT_BYTES.get(tensor.dtype, float_bytes)
    group_size = group_size_for(tensor.shape[-1])
    if bits and group_size and not _ROUTER.search(name):
        return affine(bits, group_size, float_bytes)
    return float_bytes


def _described_tensors(config: ModelConfig) -> Iterator[tuple[str, Stored]]:
    """What a checkpoint of this config holds."""
    floats = "F32" if config.stores_float32 else "BF16"
    for module, shape in _modules(config):
        name, is_matrix = f"{module}.weight", len(shape) > 1
        affine = config.affine.format_of(module) if config.affine and is_matrix else None
        if affine and shape[-1] % affine.group_size == 0:
            *rows, inputs = shape
            yield name, Stored(_PACKED, (*rows, inputs * affine.bits // 32))
            for part in ("scales", "biases"):
                yield f"{module}.{part}", Stored(floats, (*rows, inputs // affine.group_size))
        elif config.fp8_block and _FP8_MODULES.search(module):
            yield name, Stored(_FP8, shape)
        else:
            yield name, Stored(floats, shape)


def _modules(config: ModelConfig) -> _Modules:
    """Matrices have mlx-lm's names, by which a config gives them their own bits.

    A layer's names begin with its number, and its norms and biases are given as one vector.
    """
    hidden = config.hidden_size
    yield "model.embed_tokens", (config.vocab_size, hidden)
    if not config.tie_word_embeddings:
        yield "lm_head", (config.vocab_size, hidden)
    yield "model.norm", (hidden,)
    for layer in range(config.layers):
        mixing = _attention(config)
        if config.hybrid and config.cache_kind(layer) == "state":
            mixing = _recurrence(config, config.hybrid.shape)
        for name, shape in (*mixing, *_feed_forward(config, layer)):
            yield f"{layer}.{name}", shape


def _attention(config: ModelConfig) -> _Modules:
    hidden = config.hidden_size
    query_size, kv_size = config.query_heads * config.head_size, config.kv_heads * config.head_size
    vector_size = (
        2 * hidden
        + config.qk_norm * 2 * config.head_size
        + config.qkv_bias * (query_size + 2 * kv_size)
        + config.output_bias * hidden
        + config.mlp_bias * (2 * config.intermediate_size + hidden)
    )
    yield "vectors", (vector_size,)
    yield "self_attn.q_proj", (2 * query_size if config.hybrid else query_size, hidden)
    yield "self_attn.k_proj", (kv_size, hidden)
    yield "self_attn.v_proj", (kv_size, hidden)
    yield "self_attn.o_proj", (hidden, query_size)


def _recurrence(config: ModelConfig, delta: DeltaShape) -> _Modules:
    hidden = config.hidden_size
    yield "vectors", (2 * hidden,)
    yield "linear_attn.conv1d", (delta.taps * delta.channels + 2 * delta.value_heads + delta.value_size,)
    outputs = {"qkv": delta.channels, "z": delta.values, "b": delta.value_heads, "a": delta.value_heads}
    if config.model_type == "qwen3_next":
        outputs = {"qkvz": delta.channels + delta.values, "ba": 2 * delta.value_heads}
    for part, size in outputs.items():
        yield f"linear_attn.in_proj_{part}", (size, hidden)
    yield "linear_attn.out_proj", (hidden, delta.values)


def _feed_forward(config: ModelConfig, layer: int) -> _Modules:
    hidden, moe = config.hidden_size, config.moe

    def mlp(name: str, width: int, *experts: int) -> _Modules:
        yield f"{name}.gate_proj", (*experts, width, hidden)
        yield f"{name}.up_proj", (*experts, width, hidden)
        yield f"{name}.down_proj", (*experts, hidden, width)

    if moe is None or not moe.is_sparse(layer):
        yield from mlp("mlp", config.intermediate_size)
        return
    if moe.shared_width:
        yield "mlp.shared_expert_gate", (1, hidden)
        yield from mlp("mlp.shared_expert", moe.shared_width)
    yield "mlp.gate", (moe.experts, hidden)
    yield from mlp("mlp.switch_mlp", moe.width, moe.experts)
