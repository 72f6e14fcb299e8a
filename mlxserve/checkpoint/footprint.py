"""The memory that a model will need, worked out before its weights are read and without MLX.

`plan` shows these figures, and the server starts from the same ones.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mlxserve.checkpoint import weight_sizes
from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.core.budget import Budget, PoolShape, allowed_bytes
from mlxserve.core.errors import UserError
from mlxserve.core.scheduler import Limits
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import MIB

# Resident sizes on Linux, measured with vocabularies of 49,152 and 151,936 tokens.
_ENGINE_BASE_BYTES, _ENGINE_BYTES_PER_TOKEN = 100 * MIB, 700
_FRONT_BASE_BYTES, _FRONT_BYTES_PER_TOKEN = 58 * MIB, 1120

# Long enough to keep the device busy, short enough that other streams do not stall behind one step.
_GPU_STEP_TOKENS, _CPU_STEP_TOKENS, _STOCK_CPU_STEP_TOKENS = 2048, 256, 64
_GPU_STEP_SCORED, _CPU_STEP_SCORED = 64, 16
_CPU_HEAD_SIZE_UNIT = 16

_FLOAT32_BYTES = 4
# The CPU kernels' sampler works on one row of logits at a time. MLX's makes copies of the whole batch.
_CPU_TEMPORARY_ROWS = 12
# A sequence with penalties keeps two rows of its own: the tokens of its prompt, and its counts.
_PENALTY_ROWS = 2
# Python's own objects for a batch, which matter only beside a tiny model.
_BOOKKEEPING_BYTES = 2 * MIB
_MLX_SAMPLED_COPIES, _MLX_SCORED_COPIES = 8, 3
# Metal holds the arrays of ten command buffers, each closed at about 40 million elements.
_GPU_ELEMENTS_IN_FLIGHT = 10 * 40_000_000
_GATHERED_LAYERS_IN_FLIGHT = 4
# For these head sizes, MLX's attention on Metal holds the score matrix only for a short span.
_FUSED_HEAD_SIZES, _SHORT_SPAN_TOKENS = (64, 72, 80, 96, 128), 8
# Each of the CPU kernels' threads keeps a partial result, a head and a cache line, for 3 queries in 4 keys.
_CPU_PARTIALS_PER_KEY, _CACHE_LINE_FLOATS, _USUAL_THREADS = 0.75, 16, 8


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    scratch_bytes: int
    engine_process_bytes: int
    front_process_bytes: int
    active_weights_bytes: int
    """What decoding one token reads: only the chosen experts, and no table that is merely looked up."""
    shape: PoolShape
    limits: Limits
    """`max_model_len` is the context that the scratch allows for. The pool may hold less."""

    def budget(self, limit_bytes: int) -> Budget:
        """For a server that has the limit to itself."""
        return shared_budget([self], limit_bytes)


def shared_budget(footprints: Sequence[Footprint], limit_bytes: int) -> Budget:
    """For one server with all these models: an engine each, and one front that holds every tokenizer."""
    process_bytes = sum(each.engine_process_bytes + each.front_process_bytes for each in footprints)
    return Budget(
        limit_bytes,
        weights_bytes=sum(each.weights_bytes for each in footprints),
        scratch_bytes=sum(each.scratch_bytes for each in footprints),
        process_bytes=process_bytes - (len(footprints) - 1) * _FRONT_BASE_BYTES,
    )


def estimate_footprint(
    config: ModelConfig,
    tensors: Mapping[str, TensorEntry] | None,
    settings: EngineSettings,
    device: DeviceInfo,
) -> Footprint:
    """Without `tensors`, the weights are those that the config describes."""
    on_cpu_kernels = not (
        device.is_gpu or settings.attention == "gather" or config.head_size % _CPU_HEAD_SIZE_UNIT
    )
    on_stock_cpu = not (device.is_gpu or on_cpu_kernels)
    is_float32 = settings.dtype == "float32" or (settings.dtype == "auto" and on_stock_cpu)
    element_bytes = _FLOAT32_BYTES if is_float32 else 2

    stored = weight_sizes.stored_tensors(config, tensors)
    if settings.quantize_bits and weight_sizes.is_quantised(stored):
        raise weight_sizes.quantised_twice(settings.model_path)
    loading = weight_sizes.Loading(element_bytes, on_cpu_kernels, settings.quantize_bits)
    weights_bytes, active_bytes = weight_sizes.weights_bytes(config, stored, loading)

    limits = _limits(config, settings, device.is_gpu, on_stock_cpu)
    if on_cpu_kernels:
        scratch = _cpu_scratch(config, limits, settings.threads or min(os.cpu_count() or 1, _USUAL_THREADS))
    else:
        scratch = _mlx_scratch(config, limits, element_bytes, device.is_gpu)
    kv_bytes_per_token = config.kv_bytes_per_token(element_bytes)
    if settings.kv_cache_dtype == "int8":
        kv_bytes_per_token = 2 * config.layers * config.kv_heads * (config.head_size + _FLOAT32_BYTES)
    shallow = Footprint(
        weights_bytes=weights_bytes,
        scratch_bytes=scratch.fixed_bytes,
        engine_process_bytes=_ENGINE_BASE_BYTES + _ENGINE_BYTES_PER_TOKEN * config.vocab_size,
        front_process_bytes=_FRONT_BASE_BYTES + _FRONT_BYTES_PER_TOKEN * config.vocab_size,
        active_weights_bytes=active_bytes,
        shape=PoolShape(config.layers, settings.page_tokens, kv_bytes_per_token, device.max_buffer_bytes),
        limits=limits,
    )
    context_tokens = settings.max_model_len or _affordable_context(shallow, scratch, settings, device)
    return replace(
        shallow,
        scratch_bytes=scratch.fixed_bytes + context_tokens * scratch.bytes_per_context_token,
        limits=replace(limits, max_model_len=context_tokens),
    )


@dataclass(frozen=True)
class _Scratch:
    fixed_bytes: int
    bytes_per_context_token: int


def _limits(config: ModelConfig, settings: EngineSettings, is_gpu: bool, on_stock_cpu: bool) -> Limits:
    if settings.max_model_len is not None and settings.max_model_len > config.max_position_embeddings:
        raise UserError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{config.max_position_embeddings}. Lower it. If RoPE scaling lets this model go further, raise "
            "max_position_embeddings in its config too."
        )
    step_tokens = _GPU_STEP_TOKENS if is_gpu else _STOCK_CPU_STEP_TOKENS if on_stock_cpu else _CPU_STEP_TOKENS
    return Limits(
        page_tokens=settings.page_tokens,
        max_model_len=settings.max_model_len or config.max_position_embeddings,
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=settings.max_step_tokens or max(step_tokens, settings.max_num_seqs),
        max_step_scored=_GPU_STEP_SCORED if is_gpu else _CPU_STEP_SCORED,
        prefix_caching=settings.prefix_caching,
    )


def _affordable_context(
    shallow: Footprint, scratch: _Scratch, settings: EngineSettings, device: DeviceInfo
) -> int:
    """Scratch for a context that the pool cannot hold would only take room from the pool."""
    shape = shallow.shape
    free_bytes = shallow.budget(allowed_bytes(device.limit_bytes, settings.memory)).free_bytes
    pages = free_bytes // (shape.charged_page_bytes + shape.page_tokens * scratch.bytes_per_context_token)
    if settings.memory.kv_bytes is not None:
        pages = min(pages, settings.memory.kv_bytes // shape.page_bytes)
    return min(shallow.limits.max_model_len, max(pages, 1) * shape.page_tokens)


def _widths(config: ModelConfig) -> tuple[int, int, int]:
    """For one token: its queries, keys and values; its MLP's inner values; its experts' outputs."""
    qkv = (config.query_heads + 2 * config.kv_heads) * config.head_size
    if (moe := config.moe) is None:
        return qkv, config.intermediate_size, 0
    has_dense_layers = not all(map(moe.is_sparse, range(config.layers)))
    inner = max(moe.top_k * moe.width, has_dense_layers * config.intermediate_size)
    return qkv, inner, moe.top_k * config.hidden_size


def _cpu_scratch(config: ModelConfig, limits: Limits, threads: int) -> _Scratch:
    """Each op runs at once, so only its own inputs and outputs are alive."""
    qkv, inner, expert_outputs = _widths(config)
    per_token = 5 * config.hidden_size + max(3 * qkv, 4 * inner + expert_outputs)
    rows = limits.max_num_seqs + limits.max_step_scored
    vocabulary_rows = rows + _PENALTY_ROWS * limits.max_num_seqs + _CPU_TEMPORARY_ROWS
    floats = (limits.max_step_tokens + rows) * per_token + vocabulary_rows * config.vocab_size
    partial_floats = threads * _CPU_PARTIALS_PER_KEY * (config.head_size + _CACHE_LINE_FLOATS)
    return _Scratch(floats * _FLOAT32_BYTES + _BOOKKEEPING_BYTES, int(partial_floats * _FLOAT32_BYTES))


def _mlx_scratch(config: ModelConfig, limits: Limits, element_bytes: int, is_gpu: bool) -> _Scratch:
    qkv, inner, expert_outputs = _widths(config)
    layer = limits.max_step_tokens * (6 * config.hidden_size + 4 * qkv + 5 * inner + 3 * expert_outputs)
    activations = min(config.layers * layer, max(layer, _GPU_ELEMENTS_IN_FLIGHT))
    rows = _MLX_SAMPLED_COPIES * limits.max_num_seqs + _MLX_SCORED_COPIES * limits.max_step_scored
    gathered, scores = 2 * config.kv_heads * config.head_size, 0
    if is_gpu and config.head_size in _FUSED_HEAD_SIZES:
        gathered += _SHORT_SPAN_TOKENS * config.query_heads
    else:
        pairs = min(limits.max_chunk_pairs, limits.max_step_tokens * limits.max_model_len)
        scores = _GATHERED_LAYERS_IN_FLIGHT * pairs * config.query_heads
    return _Scratch(
        (activations + scores) * element_bytes + rows * config.vocab_size * _FLOAT32_BYTES,
        _GATHERED_LAYERS_IN_FLIGHT * gathered * element_bytes,
    )
