"""Builds the work on which each Metal kernel is timed against its fallback.

A workload calls the op of whichever back end it is given, so both sides do the same work.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS, block_size
from mlxserve.checkpoint.quantization import FP4_FORMATS
from mlxserve.ops.base import (
    MAX_TOP_SCORES,
    DeltaWeights,
    ExpertWeights,
    HeadNorms,
    Matrix,
    SharedExpert,
    Span,
)
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.mlx.delta import State
from mlxserve.ops.mlx.ops import LayoutT, MlxBase, MlxLinear, MlxOps

_NORM_EPS = 1e-6
# Experts are timed in the commonest format, and so few that they take at most about 200 MiB.
_BITS, _GROUP_SIZE, _MOST_EXPERT_WEIGHTS = 4, 64, 360_000_000
_MOST_TIMED_OUTPUTS = 32768


class Bucket(NamedTuple):
    """Gives the size of a step that is timed."""

    rows: int
    depth_tokens: int = 1
    is_prefill: bool = False
    """Whether the rows are one prompt, rather than a token of each sequence."""


class TimedOp(NamedTuple):
    """Holds an input, and the op as a function of it. The next call waits for the op's last output."""

    x: mx.array
    op: Callable[[mx.array], Sequence[mx.array]]


class Workload(Protocol):
    """Builds a kernel's work, on either back end."""

    def __call__(self, ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp: ...


def attention(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    spans = _decode_spans(shape, bucket)
    plan = ops.plan(shape.spec, spans)
    cache = ops.new_cache(shape.spec, sum(len(span.pages) for span in spans))
    queries = _random(shape, bucket.rows, shape.query_heads, shape.head_size)
    # Only a first chunk reads its own rows instead of the pool, so those can be anything.
    sinks = mx.ones(shape.query_heads) if shape.has_sinks else None
    return TimedOp(queries, lambda x: [ops.attend(x, x, cache, plan, sinks)])


def rotate(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    plan, weight = ops.plan(shape.spec, _decode_spans(shape, bucket)), _random(shape, shape.head_size)
    norms = HeadNorms(weight, weight, _NORM_EPS, shape.norms_values) if shape.qk_norm else None
    return TimedOp(
        _random(shape, bucket.rows, shape.qkv_width),
        lambda x: ops.rotate(x, norms, plan)[: 1 + shape.has_own_kv],
    )


def rotate_latents(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    spec, rows = shape.spec, bucket.rows
    plan, norm = ops.plan(spec, _decode_spans(shape, bucket)), _random(shape, spec.latent_size)
    plain, rotary = (
        _random(shape, rows, spec.query_heads * size) for size in (spec.latent_size, spec.rotary_size)
    )
    return TimedOp(
        _random(shape, rows, spec.head_size),
        lambda x: ops.rotate_latents(plain, rotary, x, norm, _NORM_EPS, plan),
    )


def add_norm(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    weight = _random(shape, shape.hidden_size)
    return TimedOp(
        _random(shape, bucket.rows, shape.hidden_size), lambda x: [ops.add_norm(x, weight, _NORM_EPS, x)]
    )


def swiglu(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    return TimedOp(_random(shape, bucket.rows, 2 * shape.mlp_width), lambda x: [ops.swiglu(x)])


def route(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    ones = mx.ones(shape.experts)

    def op(logits: mx.array) -> list[mx.array]:
        if shape.sigmoid_groups:
            routing = ops.route_sigmoid(logits, shape.top_k, shape.normalize, shape.router, ones)
        else:
            routing = ops.route(logits, shape.top_k, shape.normalize, ones if shape.scales_experts else None)
        return [part for part in reversed(routing) if isinstance(part, mx.array)]

    return TimedOp(_random(shape, bucket.rows, shape.experts), op)


def combine(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    rows = bucket.rows
    routing = MlxOps(shape.dtype).route(_random(shape, rows, shape.experts), shape.top_k, shape.normalize)
    residual = _random(shape, rows, shape.hidden_size) if shape.adds_residual else None
    products = _random(shape, rows * shape.top_k, 1, shape.hidden_size)
    return TimedOp(products, lambda x: [ops.combine(x, routing, residual)])


def top_k(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    count = min(MAX_TOP_SCORES, shape.vocab_size)
    return TimedOp(_random(shape, bucket.rows, shape.vocab_size), lambda x: ops.top_scores(x, count))


def delta(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    """Leaves out MLX's delta rule, which runs between the two kernels and is the same on both sides."""
    sizes, sequences = shape.delta, 1 if bucket.is_prefill else bucket.rows
    weights = _delta_weights(shape)
    history = mx.ones((sequences, sizes.taps - 1, sizes.channels), shape.dtype)

    def op(mixed: mx.array) -> list[mx.array]:
        outputs = ops.convolve(mixed.reshape(sequences, -1, sizes.mixed_width), history, weights)
        return [*outputs, ops.gated_norm(outputs[2].flatten(0, 1), mixed, weights)]

    return TimedOp(_random(shape, bucket.rows, sizes.mixed_width), op)


def delta_step(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    sizes, weights = shape.delta, _delta_weights(shape)
    state = State(
        mx.ones((bucket.rows, sizes.value_heads, sizes.value_size, sizes.key_size)),
        mx.ones((bucket.rows, sizes.taps - 1, sizes.channels), shape.dtype),
    )

    def op(mixed: mx.array) -> list[mx.array]:
        gated, after = ops.recur(mixed, state, weights)
        return [*after, gated]

    return TimedOp(_random(shape, bucket.rows, 1, sizes.mixed_width), op)


def experts(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    hidden, width = (size + -size % _GROUP_SIZE for size in (shape.hidden_size, shape.mlp_width))
    count = max(min(shape.experts, _MOST_EXPERT_WEIGHTS // (3 * hidden * width)), shape.top_k)

    def linear(*rows: int, inputs: int) -> MlxLinear:
        codes = mx.ones((*rows, inputs * _BITS // 32), mx.uint32)
        bias = mx.ones(rows, shape.dtype) if shape.has_expert_bias else None
        if form := FP4_FORMATS.get(shape.fp4_mode):
            scales = mx.ones((*rows, inputs // form.group_size), mx.uint8)
            return MlxLinear((Matrix(codes, scales, None, _BITS, form.group_size, bias, form.mode),))
        scales = mx.full((*rows, inputs // _GROUP_SIZE), 1 / inputs, shape.dtype)
        return MlxLinear((Matrix(codes, scales, -scales, _BITS, _GROUP_SIZE, bias),))

    shared = SharedExpert(
        linear(2 * width, inputs=hidden),
        linear(hidden, inputs=width),
        linear(1, inputs=hidden) if shape.gates_shared_expert else None,
    )
    weights = ExpertWeights(
        linear(count, 2 * width, inputs=hidden),
        linear(count, hidden, inputs=width),
        shared if shape.has_shared_expert else None,
    )
    routing = MlxOps(shape.dtype).route(_random(shape, bucket.rows, count), shape.top_k, shape.normalize)
    return TimedOp(
        _random(shape, bucket.rows, hidden),
        lambda x: [ops.experts(x, weights, routing, x if shape.adds_residual else None)],
    )


def block_product(kind: str, ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    """The matrix is a part of the output head, large enough that it must come from memory."""
    outputs, inputs = min(shape.vocab_size, _MOST_TIMED_OUTPUTS), shape.hidden_size + -shape.hidden_size % 256
    form, (block_inputs, block_bytes) = LOADED_FORMATS[kind], block_size(kind)
    if kind in ops.block_types:
        matrix = Matrix.of_blocks(mx.ones((outputs, inputs // block_inputs * block_bytes), mx.uint8), kind)
    else:
        scales = mx.full((outputs, inputs // form.group_size), 1 / inputs, shape.dtype)
        codes = mx.ones((outputs, inputs * form.bits // 32), mx.uint32)
        matrix = Matrix(codes, scales, -scales, form.bits, form.group_size)
    return TimedOp(_random(shape, bucket.rows, inputs), lambda x: [ops.linear(x, MlxLinear((matrix,)))])


def top_p(ops: MlxBase[LayoutT], shape: KernelShape, bucket: Bucket) -> TimedOp:
    scores, shares = (
        3 * _random(shape, bucket.rows, shape.vocab_size).astype(mx.float32),
        mx.full((bucket.rows, 1), 0.95),
    )
    return TimedOp(
        mx.exp(scores - scores.max(axis=-1, keepdims=True)), lambda x: [ops.top_p_floor(x, shares)]
    )


def _delta_weights(shape: KernelShape) -> DeltaWeights:
    sizes = shape.delta
    heads, taps = mx.ones(sizes.value_heads), mx.ones((sizes.taps, sizes.channels))
    return DeltaWeights(sizes, taps, -heads, heads, mx.ones(sizes.value_size), _NORM_EPS)


def _random(shape: KernelShape, *sizes: int) -> mx.array:
    return mx.random.normal(sizes, shape.dtype, key=mx.random.key(0))


def _decode_spans(shape: KernelShape, bucket: Bucket) -> list[Span]:
    pages = -(-bucket.depth_tokens // shape.page_tokens)
    tables = np.arange(bucket.rows * pages, dtype=np.int32).reshape(bucket.rows, pages)
    return [Span(bucket.depth_tokens - 1, 1, table) for table in tables]
