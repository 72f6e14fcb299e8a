"""Times each Metal kernel against its fallback, at a few batch sizes and depths."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx

from mlxserve.core.units import MIB
from mlxserve.ops.metal.choice import KernelChoice, Timing
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.registry import Kernel, kernel_named
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.workloads import Bucket, TimedOp

DECODE_ROWS = (1, 4, 16, 64)
PREFILL_ROWS = 512
DEPTHS_TOKENS = (256, 2048, 16384)
# A larger bucket goes by the nearest one that is timed.
_MAX_CONTEXT_BYTES = 256 * MIB
# Enough calls that the wait for the device is a small part, and enough rounds that one is undisturbed.
CALLS, ROUNDS = 8, 4


def time_kernels(
    shape: KernelShape, names: Sequence[str], clock: Callable[[], float] = time.perf_counter
) -> Iterator[Timing]:
    for kernel in map(kernel_named, names):
        for bucket in buckets(kernel, shape):
            seconds = best_seconds(kernel, shape, bucket, clock, frozenset(names))
            yield Timing(kernel.name, bucket.rows, bucket.depth_tokens, *seconds)


def buckets(kernel: Kernel, shape: KernelShape) -> list[Bucket]:
    """Return the sizes of step at which the kernel is timed."""
    if not kernel.is_timed:
        return []
    most_tokens = _MAX_CONTEXT_BYTES // (2 * shape.kv_heads * shape.head_size * shape.dtype.size)
    sizes = itertools.product(DECODE_ROWS, DEPTHS_TOKENS if kernel.timed_at_depths else (1,))
    decodes = [
        Bucket(rows, depth)
        for rows, depth in sizes
        if rows * depth <= most_tokens and rows <= kernel.most_rows
    ]
    return [*decodes, Bucket(PREFILL_ROWS, is_prefill=True)] if kernel.timed_in_prefill else decodes


def best_seconds(
    kernel: Kernel, shape: KernelShape, bucket: Bucket, clock: Callable[[], float], verified: frozenset[str]
) -> list[float]:
    """Time one call of the kernel and of its fallback. They take turns, so a busy GPU slows both alike."""
    # A fallback may use other kernels, as it would in a step.
    works = [
        kernel.workload(MetalOps(shape.dtype, KernelChoice(names)), shape, bucket)
        for names in (verified, verified - {kernel.name})
    ]
    best = [math.inf, math.inf]
    for _ in range(ROUNDS):  # the first also compiles, and so is never the best
        for side, work in enumerate(works):
            started_at = clock()
            _run_chain(work)
            best[side] = min(best[side], (clock() - started_at) / CALLS)
    mx.clear_cache()
    return best


def _run_chain(work: TimedOp) -> None:
    """Each call waits for the one before, as layers do. Side by side they would hide their latency."""
    x, op = work
    outputs: list[mx.array] = []
    for _ in range(CALLS):
        outputs += op(x)
        x = x + (outputs[-1][(slice(1),) * outputs[-1].ndim].reshape(()) * 0).astype(x.dtype)
    mx.eval(x, outputs)
