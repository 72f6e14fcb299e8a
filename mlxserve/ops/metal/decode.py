"""Plans and launches the paged decode kernel and its merge."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxserve.ops.base import AttentionSpec, Span
from mlxserve.ops.metal.source import Program, Programs, replayed

HEAD_SIZES = (64, 128, 256)
MAX_GROUP_HEADS = 16

# These five restate constants of the kernels.
_DECODE_THREADS = 128
_MERGE_THREADS = 256
_HEADS_PER_THREADGROUP = 8
_PARTITION_FIELDS = 4
_ROUND_TOKENS = 64  # One tile for each simdgroup.

# About six for each core of the largest GPU, so that even one sequence fills it.
_TARGET_THREADGROUPS = 512
# Below this, writing and merging a partition's output is no longer small beside reading its K and V.
_MIN_PARTITION_TOKENS = 128
# Up to this depth, splitting would save less than the merge's dispatch costs.
_UNSPLIT_TOKENS = 256
# MLX passes an input of under 8 elements in another address space, and so would compile the kernel again.
_PADDING = [0] * 8
# In place of where a partition's pages start, for one whose slots lie beside the pool.
_UNSTORED = -1


def unsupported_reason(query_heads: int, kv_heads: int, head_size: int) -> str | None:
    """Why the attention kernels cannot serve a model of this shape, or None if they can."""
    if head_size not in HEAD_SIZES:
        sizes = ", ".join(map(str, HEAD_SIZES))
        return f"the Metal kernels take head sizes {sizes}, and this model's is {head_size}"
    if query_heads % kv_heads or query_heads > MAX_GROUP_HEADS * kv_heads:
        return (
            f"the Metal kernels take 1 to {MAX_GROUP_HEADS} query heads for each KV head, "
            f"and this model has {query_heads} for {kv_heads}"
        )
    return None


@dataclass(frozen=True)
class DecodePlan:
    """Holds the kernels' inputs for the short spans of a step. The .metal files show their layouts."""

    spec: AttentionSpec
    row_count: int
    partition_count: int
    tables: mx.array
    partitions: mx.array
    row_starts: mx.array


def plan_decode(spec: AttentionSpec, spans: Sequence[Span]) -> DecodePlan:
    """Cut each row's context into partitions. They form one list, so a deep row costs others nothing."""
    lengths = [span.start + row + 1 for span in spans for row in range(span.count)]
    partition_tokens = _partition_tokens(spec, lengths)
    tables = [span.pages[: (span.start + span.count - 1) // spec.page_tokens + 1] for span in spans]
    partitions: list[int] = []
    row_starts, table_start = [0], 0
    for span, table in zip(spans, tables, strict=True):
        for length in range(span.start + 1, span.start + span.count + 1):
            row = len(row_starts) - 1
            for first in range(0, stored := length - span.unstored, partition_tokens):
                partitions += (row, table_start, first, min(first + partition_tokens, stored))
            if span.unstored:
                partitions += (row, _UNSTORED, row * span.unstored, (row + 1) * span.unstored)
            row_starts.append(len(partitions) // _PARTITION_FIELDS)
        table_start += len(table)
    return DecodePlan(
        spec=spec,
        row_count=len(lengths),
        partition_count=row_starts[-1],
        tables=mx.array(np.concatenate([*tables, _PADDING], dtype=np.int32)),
        partitions=mx.array(partitions + _PADDING, mx.int32),
        row_starts=mx.array(row_starts + _PADDING, mx.int32),
    )


def _partition_tokens(spec: AttentionSpec, lengths: Sequence[int]) -> int:
    if max(lengths) <= _UNSPLIT_TOKENS:
        return _UNSPLIT_TOKENS
    work_tokens = sum(lengths) * spec.kv_heads * _head_blocks(spec)
    rounds = -(-work_tokens // (_TARGET_THREADGROUPS * _ROUND_TOKENS))
    return max(_MIN_PARTITION_TOKENS, rounds * _ROUND_TOKENS)


def _head_blocks(spec: AttentionSpec) -> int:
    return -(-spec.query_heads // (spec.kv_heads * _HEADS_PER_THREADGROUP))


def paged_decode(
    programs: Programs, queries: mx.array, pool: mx.array, plan: DecodePlan, unstored: mx.array | None = None
) -> mx.array:
    """Return [rows, query_heads * head_size] for the plan's rows, which are the first of `queries`.

    Only the type and the head size are compiled in, so variants are few.
    """
    beside = pool if unstored is None else unstored
    sizes = (plan.row_count, plan.partition_count, queries.size, pool.size, beside.size, plan.tables.size)
    launch = _attend(programs["paged_decode"], programs["merge_partitions"], plan.spec, sizes)
    return launch(queries, pool, beside, plan.tables, plan.partitions, plan.row_starts)


@replayed
def _attend(
    decode: Program, merge: Program, spec: AttentionSpec, sizes: tuple[int, ...], *arrays: mx.array
) -> mx.array:
    rows, partition_count = sizes[:2]
    queries, pool, unstored, tables, partitions, row_starts = arrays
    is_split = partition_count > rows
    partial_dtype = mx.float32 if is_split else queries.dtype
    width = spec.query_heads * spec.head_size
    partials, log_sums = decode(
        inputs=[
            queries,
            pool,
            unstored,
            tables,
            partitions,
            mx.array(spec.page_tokens),
            mx.array(spec.scale, mx.float32),
        ],
        template=[("PoolT", pool.dtype), ("OutT", partial_dtype), ("HEAD_SIZE", spec.head_size)],
        grid=(_DECODE_THREADS * _head_blocks(spec), spec.kv_heads, partition_count),
        threadgroup=(_DECODE_THREADS, 1, 1),
        output_shapes=[(partition_count, width), (partition_count, spec.query_heads)],
        output_dtypes=[partial_dtype, mx.float32],
    )
    if not is_split:
        return partials
    return merge(
        inputs=[partials, log_sums, row_starts],
        template=[("T", queries.dtype), ("HEAD_SIZE", spec.head_size)],
        grid=(_MERGE_THREADS, spec.query_heads, rows),
        threadgroup=(_MERGE_THREADS, 1, 1),
        output_shapes=[(rows, width)],
        output_dtypes=[queries.dtype],
    )[0]
