"""Times each Metal kernel against its twin, at a few batch sizes and depths."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlxserve.core.units import MIB
from mlxserve.ops.base import DeltaWeights, HeadNorms, Span
from mlxserve.ops.metal.choice import Kernel, Timing
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.autotune.shape import KernelShape
from mlxserve.runtime.sampling.draw import CANDIDATES

DECODE_ROWS = (1, 4, 16, 64)
PREFILL_ROWS = 512
DEPTHS_TOKENS = (256, 2048, 16384)
# A larger bucket goes by the nearest one that is timed.
_MAX_CONTEXT_BYTES = 256 * MIB
# Enough calls that the wait for the device is a small part, and enough rounds that one is undisturbed.
CALLS, ROUNDS = 8, 4

_Work = tuple[mx.array, Callable[[mx.array], Sequence[mx.array]]]
"""An input, and the op as a function of it."""


def time_kernels(
    shape: KernelShape, kernels: Sequence[Kernel], clock: Callable[[], float] = time.perf_counter
) -> Iterator[Timing]:
    for kernel in kernels:
        for rows, depth_tokens in buckets(kernel, shape):
            yield Timing(kernel, rows, depth_tokens, *best_seconds(kernel, shape, rows, depth_tokens, clock))


def buckets(kernel: Kernel, shape: KernelShape) -> list[tuple[int, int]]:
    """(rows, depth in tokens)"""
    if kernel != "attention":
        return [(rows, 1) for rows in (DECODE_ROWS if kernel == "top_k" else (*DECODE_ROWS, PREFILL_ROWS))]
    most_tokens = _MAX_CONTEXT_BYTES // (2 * shape.kv_heads * shape.head_size * shape.dtype.size)
    return [pair for pair in itertools.product(DECODE_ROWS, DEPTHS_TOKENS) if math.prod(pair) <= most_tokens]


def best_seconds(
    kernel: Kernel, shape: KernelShape, rows: int, depth_tokens: int, clock: Callable[[], float]
) -> list[float]:
    """Of one call of the kernel and of its twin. They take turns, so that a busy GPU slows both alike."""
    works = [_work(kernel, ops(shape.dtype), shape, rows, depth_tokens) for ops in (MetalOps, MlxOps)]
    best = [math.inf, math.inf]
    for _ in range(ROUNDS):  # the first also compiles, and so is never the best
        for side, work in enumerate(works):
            started_at = clock()
            _run_chain(work)
            best[side] = min(best[side], (clock() - started_at) / CALLS)
    mx.clear_cache()
    return best


def _run_chain(work: _Work) -> None:
    """Each call waits for the one before, as layers do. Side by side they would hide their latency."""
    x, op = work
    outputs: list[mx.array] = []
    for _ in range(CALLS):
        outputs += op(x)
        x = x + (outputs[-1][(slice(1),) * outputs[-1].ndim].reshape(()) * 0).astype(x.dtype)
    mx.eval(x, outputs)


def _around_the_rule(ops: MlxOps, shape: KernelShape, rows: int) -> Callable[[mx.array], list[mx.array]]:
    delta, sequences = shape.delta, 1 if rows == PREFILL_ROWS else rows
    heads, history = (
        mx.ones(delta.value_heads),
        mx.ones((sequences, delta.taps - 1, delta.channels), shape.dtype),
    )
    weights = DeltaWeights(
        delta, mx.ones((delta.taps, delta.channels)), -heads, heads, mx.ones(delta.value_size), 1e-6
    )

    def op(mixed: mx.array) -> list[mx.array]:
        outputs = ops.convolve(mixed.reshape(sequences, -1, delta.mixed_width), history, weights)
        return [*outputs, ops.gated_norm(outputs[2].flatten(0, 1), mixed, weights)]

    return op


def _work(kernel: Kernel, ops: MlxOps, shape: KernelShape, rows: int, depth_tokens: int) -> _Work:
    def random(*sizes: int) -> mx.array:
        return mx.random.normal(sizes, shape.dtype, key=mx.random.key(0))

    if kernel == "swiglu":
        return random(rows, 2 * shape.mlp_width), lambda x: [ops.swiglu(x)]
    if kernel == "top_k":
        count = min(CANDIDATES, shape.vocab_size)
        return random(rows, shape.vocab_size), lambda x: ops.top_scores(x, count)
    if kernel == "delta":
        return random(rows, shape.delta.mixed_width), _around_the_rule(ops, shape, rows)
    if kernel == "route":
        return random(rows, shape.experts), lambda x: [
            part for part in ops.route(x, shape.top_k, shape.normalize)[::-1] if isinstance(part, mx.array)
        ]
    if kernel == "combine":
        routing = MlxOps(shape.dtype).route(random(rows, shape.experts), shape.top_k, shape.normalize)
        residual = random(rows, shape.hidden_size) if shape.adds_residual else None
        return random(rows * shape.top_k, 1, shape.hidden_size), lambda x: [ops.combine(x, routing, residual)]

    spec = shape.spec
    tables = np.arange(rows * -(-depth_tokens // spec.page_tokens), dtype=np.int32).reshape(rows, -1)
    plan = ops.plan(spec, [Span(depth_tokens - 1, 1, table) for table in tables])
    if kernel == "rotate":
        norms = HeadNorms(random(spec.head_size), random(spec.head_size), 1e-6) if shape.qk_norm else None
        return random(rows, shape.qkv_width), lambda x: ops.rotate(x, norms, plan)
    cache = ops.new_cache(spec, tables.size)
    # Only a first chunk reads its own rows instead of the pool, so those can be anything.
    return random(rows, spec.query_heads, spec.head_size), lambda x: [ops.attend(x, x, cache, plan)]
