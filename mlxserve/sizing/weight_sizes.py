"""Calculates the size that weights have once loaded, from a table of tensors or from the config alone."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES, LOADED_FORMATS, block_size
from mlxserve.checkpoint.layer_spec import AttentionConfig, DeltaShape, Latent, MlpConfig, MoeConfig
from mlxserve.checkpoint.quantization import MlxFormat
from mlxserve.core.errors import UserError

FP8_LOADED_BITS = 8
_GROUP_SIZES = (64, 32)  # in order of preference
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_FP8, _PACKED, _BYTES = "F8_E4M3", "U32", "U8"
_ROUTER = re.compile(
    r"\.(gate|router|router\.layer|router\.proj|ffn_gate_inp(_shexp)?|shared_expert_gate)\.weight$"
)
_EXPERTS = re.compile(r"\.(experts|switch_mlp|input_linear|output_linear)\.|_exps\.")
_EMBEDDING = re.compile(r"\.embed_tokens\.|^token_embd\.")
_LAYER_EMBEDDING = re.compile(r"\.embed_tokens_per_layer\.|^per_layer_token_embd\.")
_KEYS = re.compile(r"\.(k_proj|attn_k)\.")
_EXPERT_BIAS = re.compile(r"(_proj[._]|_exps\.)bias$")
_VOCABULARY = re.compile(rf"{_EMBEDDING.pattern}|(^|\.)lm_head\.|^output\.")
_CUT_BY_INPUTS = re.compile(r"\.(attn_output|ffn_down)")
_KV = re.compile(r"\.([kv]_proj|attn_[kv])\.")
# The small weights that are always held in float32: a recurrent layer's, sinks, and a router's own.
_FLOAT32 = re.compile(
    r"\.linear_attn\.(conv1d|norm|A_log|dt_bias)|\.ssm_(conv1d|norm|a$|dt)"
    r"|sinks|scale$|scalar$|layer_output_scale|e_score_correction_bias|exp_probs_b"
)

_FP8_MODULES = re.compile(r"_proj(_qkvz?|_z|_with_mqa)?$|embed_q$|unembed_out$")

_Modules = Iterator[tuple[str, tuple[int, ...]]]


class Stored(NamedTuple):
    """Holds as much of a tensor as its size depends on."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Loading:
    """Says how the ops in use hold weights."""

    element_bytes: int
    """The KV cache has elements of this size, and so have the scales that a conversion makes."""
    keeps_float_types: bool
    """The CPU kernels read matrices in their stored type, and vectors as float32. MLX converts both."""
    quantize_bits: int | None
    block_types: frozenset[str]
    """These types of GGUF's stay as they are in the file."""


def group_size_for(inputs: int) -> int | None:
    """Return the group size for quantising a matrix of this width, or None if it cannot be quantised."""
    return next((size for size in _GROUP_SIZES if inputs % size == 0), None)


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
        if not config.is_unused(name) and not name.endswith("_scale_inv")
    }


def block_types_in(tensors: Mapping[str, TensorEntry]) -> frozenset[str]:
    return frozenset(entry.dtype for entry in tensors.values()).intersection(BLOCK_TYPES)


def is_quantised(tensors: Mapping[str, Stored]) -> bool:
    return any(tensor.dtype in (_FP8, _PACKED, _BYTES, *LOADED_FORMATS) for tensor in tensors.values())


def weights_bytes(config: ModelConfig, tensors: Mapping[str, Stored], loading: Loading) -> tuple[int, int]:
    """Return the size of all the weights, and of those that decoding one token reads."""
    total = active = 0.0
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * (
            _block_bytes_per_element(name, tensor, config, loading)
            or _bytes_per_element(name, tensor, loading)
        )
        size *= _held_share(name, tensor, config)
        attention = config.attention_of(name)
        if attention and attention.value_is_key and _KEYS.search(name):  # it is loaded as the values' too
            size *= 2
        total += size
        layer = config.layer_of(name) if _EXPERTS.search(name) else None
        if layer and isinstance(layer.mlp, MoeConfig):
            active += size * layer.mlp.top_k / layer.mlp.experts
        elif not _LAYER_EMBEDDING.search(name) and (
            config.tie_word_embeddings or not _EMBEDDING.search(name)
        ):
            active += size
    return round(total), round(active)


def loaded_bytes(tensors: Mapping[str, Stored], loading: Loading) -> int:
    """Return the size of tensors that are loaded whole, and each once."""

    def element_bytes(name: str, tensor: Stored) -> float:
        if tensor.dtype not in loading.block_types:
            return _bytes_per_element(name, tensor, loading)
        inputs, size_bytes = block_size(tensor.dtype)
        return size_bytes / inputs

    return round(sum(math.prod(each.shape) * element_bytes(name, each) for name, each in tensors.items()))


def gguf_types(
    config: ModelConfig, tensors: Mapping[str, Stored], loading: Loading
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the types of GGUF's that stay as they are in the file, and those that are converted."""
    kept: set[str] = set()
    converted: set[str] = set()
    for name, tensor in tensors.items():
        if tensor.dtype in LOADED_FORMATS:
            is_kept = tensor.dtype == "MXFP4" or _block_bytes_per_element(name, tensor, config, loading)
            (kept if is_kept else converted).add(tensor.dtype)
    return tuple(sorted(kept)), tuple(sorted(converted))


def _held_share(name: str, tensor: Stored, config: ModelConfig) -> float:
    """Return how much of a tensor this rank holds."""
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
    attention = config.attention_of(name) if _KV.search(name) else None
    return 1 / (attention.kv_parts if attention else shard.ranks)


def _block_bytes_per_element(name: str, tensor: Stored, config: ModelConfig, loading: Loading) -> float:
    """Return 0 unless a tensor keeps its blocks. A rank converts one whose blocks it would cut through."""
    if tensor.dtype not in loading.block_types:
        return 0
    inputs, size_bytes = block_size(tensor.dtype)
    shard = config.shard
    is_cut = shard and _CUT_BY_INPUTS.search(name) and not (shard.expert_parallel and _EXPERTS.search(name))
    return 0 if shard and is_cut and tensor.shape[-1] % (shard.ranks * inputs) else size_bytes / inputs


def _bytes_per_element(name: str, tensor: Stored, loading: Loading) -> float:
    if tensor.dtype == _PACKED or _FLOAT32.search(name):
        return 4
    if tensor.dtype == _BYTES:
        return 1
    if target := LOADED_FORMATS.get(tensor.dtype):
        return target.bytes_per_weight(loading.element_bytes)
    if len(tensor.shape) < 2 or _EXPERT_BIAS.search(name):
        return 4 if loading.keeps_float_types else loading.element_bytes
    float_bytes, bits = loading.element_bytes, loading.quantize_bits
    if tensor.dtype == _FP8:
        bits = FP8_LOADED_BITS
    elif loading.keeps_float_types:
        float_bytes = _FLOAT_BYTES.get(tensor.dtype, float_bytes)
    group_size = group_size_for(tensor.shape[-1])
    if bits and group_size and not _ROUTER.search(name):
        return MlxFormat(bits, group_size).bytes_per_weight(float_bytes)
    return float_bytes


def _described_tensors(config: ModelConfig) -> Iterator[tuple[str, Stored]]:
    """Yield the tensors that a checkpoint of this config holds."""
    floats = "F32" if config.stores_float32 else "BF16"
    for module, shape in _modules(config):
        name, is_matrix = f"{module}.weight", len(shape) > 1
        form = config.scheme.format_of(module) if config.scheme and is_matrix else None
        if form and shape[-1] % form.group_size == 0:
            *rows, inputs = shape
            yield name, Stored(_PACKED, (*rows, inputs * form.bits // 32))
            parts = {"scales": floats, "biases": floats} if form.mode == "affine" else {"scales": _BYTES}
            for part, dtype in parts.items():
                yield f"{module}.{part}", Stored(dtype, (*rows, inputs // form.group_size))
        elif config.fp8_block and _FP8_MODULES.search(module):
            yield name, Stored(_FP8, shape)
        else:
            yield name, Stored(floats, shape)


def _modules(config: ModelConfig) -> _Modules:
    """Yield each module and its shape. Matrices have mlx-lm's names, by which a config sets their bits.

    A layer's names begin with its number, and a block's norms and biases are given as one vector.
    """
    hidden = config.hidden_size
    if config.is_mtp_head:
        yield "model.fc", (hidden, 2 * hidden)
        yield "model.pre_fc_norms", (2 * hidden,)
    else:
        yield "model.embed_tokens", (config.vocab_size, hidden)
        if not config.tie_word_embeddings:
            yield "lm_head", (config.vocab_size, hidden)
    yield "model.norm", (hidden,)
    if width := sum(layer.input_size for layer in config.layers):
        yield "model.embed_tokens_per_layer", (config.vocab_size, width)
        yield "model.per_layer_model_projection", (width, hidden)
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, AttentionConfig):
            mixing = _attention(layer.mixer, hidden)
        else:
            mixing = _recurrence(layer.mixer, hidden, config.tensor_rules.joins_recurrent_inputs)
        yield f"{index}.norms", ((2 + 2 * layer.output_norms + bool(layer.input_size)) * hidden,)
        if layer.input_size:
            yield f"{index}.per_layer_input_gate", (layer.input_size, hidden)
            yield f"{index}.per_layer_projection", (hidden, layer.input_size)
        for name, shape in (*mixing, *_feed_forward(layer.mlp, hidden)):
            yield f"{index}.{name}", shape


def _attention(attention: AttentionConfig, hidden: int) -> _Modules:
    if attention.latent:
        yield from _latent_attention(attention, attention.latent, hidden)
        return
    query_size, kv_size = attention.query_size, attention.kv_size
    vector_size = (
        attention.qk_norm * 2 * attention.head_size
        + attention.qkv_bias * (query_size + 2 * kv_size)
        + attention.output_bias * hidden
    )
    yield "self_attn.vectors", (vector_size,)
    yield "self_attn.q_proj", ((1 + attention.output_gate) * query_size, hidden)
    if attention.kv_layer is None:
        for letter in "k" if attention.value_is_key else "kv":
            yield f"self_attn.{letter}_proj", (kv_size, hidden)
    yield "self_attn.o_proj", (hidden, query_size)


def _latent_attention(attention: AttentionConfig, latent: Latent, hidden: int) -> _Modules:
    heads, rank = attention.query_heads, latent.query_rank
    yield "self_attn.vectors", (rank + attention.latent_size,)
    if rank:
        yield "self_attn.q_a_proj", (rank, hidden)
    queries = heads * (latent.plain_size + attention.rotary_size)
    yield f"self_attn.{'q_b' if rank else 'q'}_proj", (queries, rank or hidden)
    yield "self_attn.kv_a_proj_with_mqa", (attention.head_size, hidden)
    yield "self_attn.embed_q", (heads, attention.latent_size, latent.plain_size)
    yield "self_attn.unembed_out", (heads, latent.value_size, attention.latent_size)
    yield "self_attn.o_proj", (hidden, heads * latent.value_size)


def _recurrence(delta: DeltaShape, hidden: int, joins_inputs: bool) -> _Modules:
    yield "linear_attn.conv1d", (delta.taps * delta.channels + 2 * delta.value_heads + delta.value_size,)
    outputs = {"qkv": delta.channels, "z": delta.values, "b": delta.value_heads, "a": delta.value_heads}
    if joins_inputs:
        outputs = {"qkvz": delta.channels + delta.values, "ba": 2 * delta.value_heads}
    for part, size in outputs.items():
        yield f"linear_attn.in_proj_{part}", (size, hidden)
    yield "linear_attn.out_proj", (hidden, delta.values)


def _feed_forward(mlp: MlpConfig | MoeConfig, hidden: int) -> _Modules:
    def swiglu(name: str, width: int, *experts: int) -> _Modules:
        yield f"{name}.gate_proj", (*experts, width, hidden)
        yield f"{name}.up_proj", (*experts, width, hidden)
        yield f"{name}.down_proj", (*experts, hidden, width)

    if isinstance(mlp, MlpConfig):
        yield "mlp.vectors", (mlp.bias * (2 * mlp.width + hidden),)
        yield from swiglu("mlp", mlp.width)
        return
    if mlp.shared_width:
        yield from swiglu("mlp" if mlp.shared == "apart" else "mlp.shared_expert", mlp.shared_width)
        if mlp.shared == "gated":
            yield "mlp.shared_expert_gate", (1, hidden)
    biases = mlp.bias * mlp.experts * (1 + 2 * mlp.width + hidden)
    yield "mlp.vectors", (biases + (mlp.shared == "apart") * 4 * hidden,)
    yield "mlp.gate", (mlp.experts, hidden)
    yield from swiglu("mlp.switch_mlp", mlp.width, mlp.experts)
