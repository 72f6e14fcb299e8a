"""Calculates the memory that a step and its sequences' states need beside the weights and the pool."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Protocol

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES, MoeConfig
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import context_limit
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.units import MIB, ceil_div

# States are set aside for a full batch, so they may take only this share of what the weights leave.
_STATES_SHARE = 1 / 6

# The CPU kernels' sampler works on one row of logits at a time. MLX's makes copies of the whole batch.
_CPU_TEMPORARY_ROWS = 12
# A sequence with penalties keeps two rows of its own: the tokens of its prompt, and its counts.
_PENALTY_ROWS = 2
# Python's own objects for a batch, which matter only beside a tiny model.
_BOOKKEEPING_BYTES = 2 * MIB
_MLX_SAMPLED_COPIES, _MLX_SCORED_COPIES = 8, 3
# Metal holds the arrays of ten command buffers, each closed at about 40 million elements.
_BUFFERS_IN_FLIGHT, _BUFFER_ELEMENTS = 10, 40_000_000
_GPU_ELEMENTS_IN_FLIGHT = _BUFFERS_IN_FLIGHT * _BUFFER_ELEMENTS
# MLX encodes ahead of the device, so the scratch of a few layers is alive at once.
LAYERS_IN_FLIGHT = 4
# For these head sizes, MLX's attention on Metal holds the score matrix only for a short span.
FUSED_HEAD_SIZES, SHORT_SPAN_TOKENS = (64, 72, 80, 96, 128), 8
_LEAST_WINDOW_BLOCK_TOKENS = 256
# Of what the weights leave. At the least, a chunk still has 128 tokens at a depth of 65,536.
_SCORES_SHARE, LEAST_CHUNK_PAIRS = 1 / 8, 2**23
# Each of the CPU kernels' threads keeps a partial result, a head and a cache line, for 3 queries in 4 keys.
_CPU_PARTIALS_PER_KEY, _CACHE_LINE_FLOATS, _USUAL_THREADS = 0.75, 16, 8


def with_state(
    limits: SchedulerConfig, state_bytes: int, page_bytes: int, free_bytes: int
) -> tuple[SchedulerConfig, int]:
    """Return the limits for sequences with a state of this size, and what a full batch's states take."""
    affordable = int(free_bytes * _STATES_SHARE) // state_bytes if state_bytes else limits.max_num_seqs
    limits = replace(
        limits,
        max_num_seqs=max(min(limits.max_num_seqs, affordable), 1),
        snapshot_pages=1 + ceil_div(state_bytes, page_bytes),
        has_state=state_bytes > 0,
    )
    # One more, for the copy that a snapshot makes.
    return limits, (limits.max_num_seqs + 1) * state_bytes


def served_context(
    limits: SchedulerConfig, model_tokens: int, requested_tokens: int | None, capacity_pages: int
) -> int:
    """Return the longest context. By default it leaves room for a snapshot, to save each turn's prefill."""
    needs_room = requested_tokens is None and limits.has_state and limits.prefix_caching
    if needs_room and 2 * limits.snapshot_pages <= capacity_pages:
        capacity_pages -= limits.snapshot_pages
    if not (capacity_tokens := limits.tokens_within(capacity_pages)):
        raise UserError("The KV cache cannot hold one page for every layer. Raise --kv-cache-memory.")
    return context_limit(model_tokens, requested_tokens, capacity_tokens)


@dataclass(frozen=True)
class Scratch:
    """Gives a size that grows with the depth of the longest context."""

    fixed_bytes: int
    bytes_per_context_token: int

    def at_depth(self, context_tokens: int) -> int:
        return self.fixed_bytes + context_tokens * self.bytes_per_context_token

    @staticmethod
    def shared_by(users: Collection["Scratch"]) -> "Scratch":
        """Return the scratch that is enough for users that take turns."""
        return Scratch(
            max(each.fixed_bytes for each in users), max(each.bytes_per_context_token for each in users)
        )


class HeadShape(Protocol):
    """Gives the heads of an attention layer, as both its config and the ops' spec of it do."""

    @property
    def query_heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...

    @property
    def head_size(self) -> int: ...


def window_block_tokens(window_tokens: int) -> int:
    """Return how many rows of a chunk MLX attends at once, in a layer with this window."""
    return max(window_tokens, _LEAST_WINDOW_BLOCK_TOKENS)


def gather_scratch(
    heads: HeadShape, element_bytes: int, is_gpu: bool, int8_kv: bool, in_flight: int, pairs: int
) -> Scratch:
    """Return what MLX's attention holds: a copy of the context, and the scores of `pairs` of query and key.

    `in_flight` is the number of layers whose scratch may be alive at once.
    """
    # A latent's values are copied out of it.
    gathered, scores = 2 * heads.kv_heads * heads.head_size, pairs * heads.query_heads
    codes_bytes = gathered if int8_kv else 0  # alive beside what they unpack to
    if is_gpu and heads.head_size in FUSED_HEAD_SIZES:
        gathered, scores = gathered + SHORT_SPAN_TOKENS * heads.query_heads, 0
    return Scratch(in_flight * scores * element_bytes, in_flight * (gathered * element_bytes + codes_bytes))


def widths(config: ModelConfig) -> tuple[int, int, int]:
    """Return the most that a token has in any layer of: mixer inputs, inner MLP values, experts' outputs."""
    mlps = [layer.mlp for layer in config.layers]
    return (
        max(layer.mixer.mixed_width for layer in config.layers),
        max(
            mlp.top_k * mlp.width + mlp.shared_width if isinstance(mlp, MoeConfig) else mlp.width
            for mlp in mlps
        ),
        max((moe.top_k for moe in config.moes), default=0) * config.hidden_size,
    )


def gathers_in_flight(config: ModelConfig) -> int:
    """Count the layers in flight that gather a whole context, and one to spare where they are not all."""
    full = sum(not attention.window_tokens for attention in config.attentions)
    return min(ceil_div(LAYERS_IN_FLIGHT * full, len(config.layers)) + 1, LAYERS_IN_FLIGHT)


def draft_rows_bytes(config: ModelConfig, limits: SchedulerConfig) -> int:
    """Return what the recurrent layers keep of a step's rows until its drafts are accepted or rejected."""
    row_floats = sum(shape.mixed_width for shape in config.recurrences)
    return limits.speculates * limits.max_step_sampled * row_floats * FLOAT32_BYTES


def layers_in_flight(config: ModelConfig, weights_bytes: int) -> int:
    """Count the layers that MLX's usual command buffers can hold at once, given the model's own weights."""
    # Weights count towards closing a command buffer, and an element of them has at most four bytes.
    layers_per_buffer = ceil_div(_BUFFER_ELEMENTS * FLOAT32_BYTES * len(config.layers), weights_bytes)
    return min(_BUFFERS_IN_FLIGHT * layers_per_buffer, len(config.layers))


def state_copies_bytes(config: ModelConfig, in_flight: int) -> int:
    """Return what each sequence's state needs on MLX beside itself.

    MLX writes a new state beside the old, after a copy if the batch has changed.
    """
    return 2 * config.state_bytes * in_flight // len(config.layers)


def large_buffer_sequences(config: ModelConfig, in_flight: int, limits: SchedulerConfig) -> int:
    """Return the largest batch that may have all its layers in flight, as large command buffers allow.

    The budget has copies of a full batch's states for a few layers, or of a few sequences' for all.
    """
    if not config.recurrences:
        return limits.max_num_seqs
    sequences = limits.max_drafting_seqs if limits.speculates else limits.max_num_seqs
    return sequences * in_flight // len(config.layers)


def with_affordable_scores(
    config: ModelConfig, limits: SchedulerConfig, element_bytes: int, free_bytes: int
) -> SchedulerConfig:
    """Where attention holds its score matrix and memory is short, deep chunks are kept shorter."""
    pair_bytes = _gathers(config, element_bytes, is_gpu=True, int8_kv=False, pairs=1).fixed_bytes
    if not pair_bytes:
        return limits
    affordable = max(int(free_bytes * _SCORES_SHARE) // pair_bytes, LEAST_CHUNK_PAIRS)
    return replace(limits, max_chunk_pairs=min(limits.max_chunk_pairs, affordable))


def cpu_scratch(config: ModelConfig, limits: SchedulerConfig, threads: int | None) -> Scratch:
    """Return the CPU kernels' scratch. Each op runs at once, so only its inputs and outputs are alive."""
    threads = threads or min(os.cpu_count() or 1, _USUAL_THREADS)
    qkv, inner, expert_outputs = widths(config)
    per_token = 5 * config.hidden_size + max(3 * qkv, 4 * inner + expert_outputs) + _layer_inputs_size(config)
    rows = limits.max_num_seqs + limits.max_step_scored
    vocabulary_rows = (
        rows * (2 if config.logit_cap else 1) + _PENALTY_ROWS * limits.max_num_seqs + _CPU_TEMPORARY_ROWS
    )
    floats = (limits.max_step_tokens + rows) * per_token + vocabulary_rows * config.vocab_size
    head_size = max(attention.head_size for attention in config.attentions)
    partial_floats = threads * _CPU_PARTIALS_PER_KEY * (head_size + _CACHE_LINE_FLOATS)
    return Scratch(floats * FLOAT32_BYTES + _BOOKKEEPING_BYTES, int(partial_floats * FLOAT32_BYTES))


def mlx_scratch(
    config: ModelConfig, limits: SchedulerConfig, element_bytes: int, is_gpu: bool, int8_kv: bool
) -> Scratch:
    qkv, inner, expert_outputs = widths(config)
    layer = limits.max_step_tokens * (6 * config.hidden_size + 4 * qkv + 5 * inner + 3 * expert_outputs)
    activations = min(len(config.layers) * layer, max(layer, _GPU_ELEMENTS_IN_FLIGHT))
    rows = _MLX_SAMPLED_COPIES * limits.max_num_seqs + _MLX_SCORED_COPIES * limits.max_step_scored
    pairs = min(limits.max_chunk_pairs, limits.max_step_tokens * limits.max_model_len)
    gathers = _gathers(config, element_bytes, is_gpu, int8_kv, pairs)
    activations += limits.max_step_tokens * _layer_inputs_size(config)
    fixed_bytes = activations * element_bytes + rows * config.vocab_size * FLOAT32_BYTES
    fixed_bytes += _window_gathers_bytes(config, limits.max_step_tokens, element_bytes, is_gpu, int8_kv)
    return replace(gathers, fixed_bytes=fixed_bytes + gathers.fixed_bytes)


def _gathers(config: ModelConfig, element_bytes: int, is_gpu: bool, int8_kv: bool, pairs: int) -> Scratch:
    in_flight = gathers_in_flight(config)
    return Scratch.shared_by(
        [
            gather_scratch(each, element_bytes, is_gpu, int8_kv, in_flight, pairs)
            for each in config.attentions
            if not each.window_tokens
        ]
    )


def _window_gathers_bytes(
    config: ModelConfig, step_tokens: int, element_bytes: int, is_gpu: bool, int8_kv: bool
) -> int:
    """Each block of a chunk gathers its own rows and a window, whatever the depth."""
    block = window_block_tokens(config.window_tokens)
    context = block + config.window_tokens
    scratches = (
        gather_scratch(each, element_bytes, is_gpu, int8_kv, LAYERS_IN_FLIGHT, step_tokens * context)
        for each in config.attentions
        if each.window_tokens
    )
    return max((each.at_depth(ceil_div(step_tokens, block) * context) for each in scratches), default=0)


def _layer_inputs_size(config: ModelConfig) -> int:
    """A token has its layers' own inputs, and the two tensors that they are made from."""
    return 3 * sum(layer.input_size for layer in config.layers)
