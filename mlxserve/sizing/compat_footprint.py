"""Estimates the memory that a model on mlx-lm's classes will need, from a probe of its unevaluated graph."""

from dataclasses import dataclass, replace

from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES
from mlxserve.checkpoint.opening import needs_own_decoder
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import PoolShape, allowed_bytes
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import MIB, ceil_div
from mlxserve.sizing.footprint import (
    Footprint,
    process_sizes,
    step_limits,
    with_useful_steps,
)
from mlxserve.sizing.grammar_sizes import standing_grammar_bytes
from mlxserve.sizing.scratch_sizes import with_state

GROWTH_TOKENS = 64
"""A sequence's cache grows by this much at a time."""

# Each is at most this share of what the weights leave: padding, room to grow, and attention's scores.
_PADDING_SHARE = _GROWTH_SHARE = 1 / 32
_SCORES_SHARE = 1 / 16
_MOST_PADDING_TOKENS = 16384
# MLX's freed buffers, which it keeps for reuse, may take this share too.
_BUFFER_CACHE_SHARE = 1 / 32
_LEAST_CHUNK_PAIRS = 2**16
# A step is measured in full at start-up, so it is smaller than the paged runner's.
_GPU_STEP_TOKENS = 1024
# A layer's temporaries, for each output of its matrices. Scores are held raw, masked and normalised.
_ACTIVATION_COPIES, _SCORE_COPIES = 3, 3
_SAMPLED_COPIES, _CPU_SAMPLED_COPIES, _SCORED_COPIES = 8, 4, 3
_GPU_LAYERS_IN_FLIGHT = 4
# A model without keys and values still has pages, to count in. A state then fills as many as these tokens.
_STATE_TOKENS = 8192
_MLX_LM_BYTES = 40 * MIB


@dataclass(frozen=True)
class ProbedSizes:
    weights_bytes: int
    active_weights_bytes: int
    element_bytes: int
    vocab_size: int
    model_tokens: int
    is_cut_to_window: bool
    """The config has a window and the class has none, so `model_tokens` is the window."""
    bytes_per_token: int
    layers: int
    growing_layers: int
    state_bytes: int
    is_reusable: bool
    """Whether all its caches can be saved as pages and state."""
    query_heads: int
    layer_outputs: int
    """Of one layer's matrices, for one token."""
    has_head: bool
    """Whether the output head was found, so that it runs only on the rows that are wanted."""
    expanded_per_token: int
    """Values that latent attention unpacks for each token of the context, while it reads a prompt."""


@dataclass(frozen=True)
class CompatFootprint:
    """Gives the memory that a compat model needs, and the parts of it that its runner must keep to."""

    footprint: Footprint
    padding_tokens: int
    """What the rows of all batches may be padded by, together."""
    buffer_cache_bytes: int
    """The part of the scratch that is for buffers which MLX has freed and keeps."""


def refuse_settings(config: CompatConfig, settings: EngineSettings) -> None:
    if (asked := settings.refused_by_compat()) and asked.paged_only:
        raise needs_own_decoder(asked.paged_only, config, asked.remedy)


def estimate_compat(sizes: ProbedSizes, settings: EngineSettings, device: DeviceInfo) -> CompatFootprint:
    if sizes.is_cut_to_window and (settings.max_model_len or 0) > sizes.model_tokens:
        raise UserError(
            f"--max-model-len {settings.max_model_len} is more than the model's sliding window of "
            f"{sizes.model_tokens}, which mlx-lm's class for it does not implement. Lower it."
        )
    settings = with_useful_steps(settings, device, lambda each: _estimate(sizes, each, device).footprint)
    return _estimate(sizes, settings, device)


def _estimate(sizes: ProbedSizes, settings: EngineSettings, device: DeviceInfo) -> CompatFootprint:
    engine_bytes, front_bytes = process_sizes(sizes.vocab_size)
    engine_bytes += standing_grammar_bytes(sizes.vocab_size, settings, device)
    allowed = allowed_bytes(device.limit_bytes, settings.memory)
    free_bytes = max(allowed - sizes.weights_bytes - engine_bytes - front_bytes, 0)
    in_flight = _GPU_LAYERS_IN_FLIGHT if device.is_gpu else 1
    token_bytes = sizes.bytes_per_token or max(ceil_div(sizes.state_bytes, _STATE_TOKENS), 1)
    # A join or a cache that grows holds a layer twice, and a GPU has several layers under way.
    shape = PoolShape(max(sizes.growing_layers // in_flight, 1), settings.page_tokens, token_bytes)

    limits = _limits(sizes, settings, device, free_bytes, token_bytes)
    limits, states_bytes = with_state(limits, sizes.state_bytes, shape.page_bytes, free_bytes)
    context_tokens = limits.max_model_len
    if settings.max_model_len is None:
        context_tokens = max(min(context_tokens, free_bytes // token_bytes), settings.page_tokens)
    padding_tokens = min(
        _MOST_PADDING_TOKENS,
        int(free_bytes * _PADDING_SHARE) // token_bytes,
        (limits.max_num_seqs - 1) * context_tokens,
    )
    spare_tokens = padding_tokens + limits.max_num_seqs * GROWTH_TOKENS
    scratch_bytes = (
        # A step makes each recurrent state anew, beside the old one.
        states_bytes
        + states_bytes * in_flight // max(sizes.layers, in_flight)
        + spare_tokens * sizes.bytes_per_token
        + context_tokens * sizes.expanded_per_token * sizes.element_bytes * in_flight
        + limits.max_chunk_pairs * _pair_bytes(sizes)
        + logits_bytes(sizes, limits, device)
        + activations_bytes(sizes, limits, device)
    )
    buffer_cache_bytes = min(scratch_bytes, int(free_bytes * _BUFFER_CACHE_SHARE))
    footprint = Footprint(
        weights_bytes=sizes.weights_bytes,
        scratch_bytes=scratch_bytes + buffer_cache_bytes,
        engine_process_bytes=engine_bytes + _MLX_LM_BYTES,
        front_process_bytes=front_bytes,
        active_weights_bytes=sizes.active_weights_bytes,
        shape=shape,
        limits=replace(limits, max_model_len=context_tokens),
    )
    return CompatFootprint(footprint, padding_tokens, buffer_cache_bytes)


def activations_bytes(sizes: ProbedSizes, limits: SchedulerConfig, device: DeviceInfo) -> int:
    """Estimate the largest step's activations. Start-up measures them, since no formula suits every class."""
    in_flight = _GPU_LAYERS_IN_FLIGHT if device.is_gpu else 1
    per_token = _ACTIVATION_COPIES * in_flight * sizes.layer_outputs
    per_token += 0 if sizes.has_head else sizes.vocab_size
    return limits.max_step_tokens * per_token * (sizes.element_bytes if device.is_gpu else FLOAT32_BYTES)


def logits_bytes(sizes: ProbedSizes, limits: SchedulerConfig, device: DeviceInfo) -> int:
    sampled_copies = _SAMPLED_COPIES if device.is_gpu else _CPU_SAMPLED_COPIES
    rows = sampled_copies * limits.max_num_seqs + _SCORED_COPIES * limits.max_step_scored
    return rows * sizes.vocab_size * FLOAT32_BYTES


def _pair_bytes(sizes: ProbedSizes) -> int:
    """Not every class reaches MLX's fused attention, so the scores are always allowed for."""
    return _SCORE_COPIES * sizes.query_heads * sizes.element_bytes


def _limits(
    sizes: ProbedSizes, settings: EngineSettings, device: DeviceInfo, free_bytes: int, token_bytes: int
) -> SchedulerConfig:
    on_stock_cpu = not device.is_gpu and settings.attention == "gather"
    limits = step_limits(sizes.model_tokens, settings, device.is_gpu, on_stock_cpu)
    step_tokens = limits.max_step_tokens
    if device.is_gpu and settings.max_step_tokens is None:
        step_tokens = max(_GPU_STEP_TOKENS, settings.max_num_seqs)
    affordable_pairs = max(int(free_bytes * _SCORES_SHARE) // _pair_bytes(sizes), _LEAST_CHUNK_PAIRS)
    affordable_seqs = max(int(free_bytes * _GROWTH_SHARE) // (GROWTH_TOKENS * token_bytes), 1)
    return replace(
        limits,
        max_num_seqs=min(limits.max_num_seqs, affordable_seqs),
        max_step_tokens=step_tokens,
        max_chunk_pairs=min(limits.max_chunk_pairs, step_tokens * limits.max_model_len, affordable_pairs),
        prefix_caching=settings.prefix_caching and sizes.is_reusable,
        private_pages=True,
        ngram_drafts=False,
    )
