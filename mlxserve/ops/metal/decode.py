"""Plans and launches the two paged decode kernels and their merge."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxserve.ops.base import AttentionSpec, Span
from mlxserve.ops.metal.source import Program, Programs, replayed

HEAD_SIZES = (64, 128, 256, 512)
MAX_GROUP_HEADS = 16
LATENT_SIZES, ROTARY_SIZES = (128, 256, 512), (16, 32, 64, 128)

# These restate constants of the kernels.
_DECODE_THREADS = 128
_WIDE_THREADS = _MERGE_THREADS = 256
_HEADS_PER_BLOCK = 8
_PARTITION_FIELDS = 4
_TILE_TOKENS = 16
_ROUND_TOKENS = 64  # One tile for each simdgroup.

# The wide kernel holds the queries and the outputs of this many blocks of heads in registers.
_MOST_WIDE_BLOCKS = 3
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


def is_wide(spec: AttentionSpec) -> bool:
    """Tell whether attention of this shape is for the wide kernel."""
    return bool(spec.latent_size) or spec.head_size == HEAD_SIZES[-1]


def unsupported_reason(spec: AttentionSpec) -> str | None:
    """Why the attention kernels cannot serve a layer of this shape, or None if they can."""
    if spec.latent_size:
        if spec.latent_size in LATENT_SIZES and spec.rotary_size in ROTARY_SIZES:
            return None
        return (
            f"the Metal kernels do not take a latent of {spec.latent_size} with a key of {spec.rotary_size}"
        )
    if spec.head_size not in HEAD_SIZES:
        sizes = ", ".join(map(str, HEAD_SIZES))
        return f"the Metal kernels take head sizes {sizes}, and this model's is {spec.head_size}"
    if spec.query_heads % spec.kv_heads or spec.query_heads > MAX_GROUP_HEADS * spec.kv_heads:
        return (
            f"the Metal kernels take 1 to {MAX_GROUP_HEADS} query heads for each KV head, "
            f"and this model has {spec.query_heads} for {spec.kv_heads}"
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
    positions = [span.start + row for span in spans for row in range(span.count)]
    partition_tokens = _partition_tokens(spec, [each + 1 - spec.first_visible(each) for each in positions])
    tables, partitions = [], []
    row_starts, table_start = [0], 0
    for span in spans:
        # The kernels count positions from the first page that is read.
        first_page = spec.first_visible(span.start) // spec.page_tokens
        skipped = first_page * spec.page_tokens
        tables.append(span.pages[first_page : (span.start + span.count - 1) // spec.page_tokens + 1])
        for position in range(span.start, span.start + span.count):
            row = len(row_starts) - 1
            first, end = spec.first_visible(position) - skipped, position + 1 - span.unstored - skipped
            while first < end:
                # A partition that begins inside a tile is that much longer, so that the next begins a tile.
                stop = min(first + -first % _TILE_TOKENS + partition_tokens, end)
                partitions += [row, table_start, first, stop]
                first = stop
            if span.unstored:
                partitions += [row, _UNSTORED, row * span.unstored, (row + 1) * span.unstored]
            row_starts.append(len(partitions) // _PARTITION_FIELDS)
        table_start += len(tables[-1])
    return DecodePlan(
        spec=spec,
        row_count=len(positions),
        partition_count=row_starts[-1],
        tables=mx.array(np.concatenate([*tables, _PADDING], dtype=np.int32)),
        partitions=mx.array(partitions + _PADDING, mx.int32),
        row_starts=mx.array(row_starts + _PADDING, mx.int32),
    )


def _partition_tokens(spec: AttentionSpec, lengths: Sequence[int]) -> int:
    if max(lengths) <= _UNSPLIT_TOKENS:
        return _UNSPLIT_TOKENS
    work_tokens = sum(lengths) * spec.kv_heads * _head_groups(spec)[0]
    rounds = -(-work_tokens // (_TARGET_THREADGROUPS * _ROUND_TOKENS))
    return max(_MIN_PARTITION_TOKENS, rounds * _ROUND_TOKENS)


def _head_groups(spec: AttentionSpec) -> tuple[int, int]:
    """Return how many threadgroups share a KV head's query heads, and how many blocks of them each takes."""
    blocks = -(-spec.query_heads // (spec.kv_heads * _HEADS_PER_BLOCK))
    each = min(blocks, _MOST_WIDE_BLOCKS) if is_wide(spec) else 1
    return -(-blocks // each), each


def paged_decode(
    programs: Programs,
    queries: mx.array,
    pool: mx.array,
    plan: DecodePlan,
    unstored: mx.array | None = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Return [rows, query_heads * value_size] for the plan's rows, which are the first of `queries`.

    Only types and sizes of heads are compiled in, so variants are few. The wide kernel takes no sinks.
    """
    beside = pool if unstored is None else unstored
    sizes = (plan.row_count, plan.partition_count, queries.size, pool.size, beside.size, plan.tables.size)
    decode = programs["wide_decode" if is_wide(plan.spec) else "paged_decode"]
    launch = _attend(decode, programs["merge_partitions"], plan.spec, sizes)
    return launch(queries, pool, beside, plan.tables, plan.partitions, plan.row_starts, sinks)


@replayed
def _attend(
    decode: Program,
    merge: Program,
    spec: AttentionSpec,
    sizes: tuple[int, ...],
    queries: mx.array,
    pool: mx.array,
    unstored: mx.array,
    tables: mx.array,
    partitions: mx.array,
    row_starts: mx.array,
    sinks: mx.array | None,
) -> mx.array:
    rows, partition_count = sizes[:2]
    is_split = partition_count > rows
    partial_dtype = mx.float32 if is_split else queries.dtype
    width, (groups, blocks) = spec.query_heads * spec.value_size, _head_groups(spec)
    inputs = [
        queries,
        pool,
        unstored,
        tables,
        partitions,
        mx.array(spec.page_tokens),
        mx.array(spec.scale, mx.float32),
    ]
    if is_wide(spec):
        assert sinks is None
        rotary_size = spec.rotary_size if spec.latent_size else 0
        threads, shape = (
            _WIDE_THREADS,
            {"VALUE_SIZE": spec.value_size, "ROTARY_SIZE": rotary_size, "HEAD_BLOCKS": blocks},
        )
    else:
        inputs.append(tables if sinks is None else sinks)
        threads, shape = _DECODE_THREADS, {"HEAD_SIZE": spec.head_size, "HAS_SINKS": sinks is not None}
    partials, log_sums = decode(
        inputs=inputs,
        template=[("PoolT", pool.dtype), ("OutT", partial_dtype), *shape.items()],
        grid=(threads * groups, spec.kv_heads, partition_count),
        threadgroup=(threads, 1, 1),
        output_shapes=[(partition_count, width), (partition_count, spec.query_heads)],
        output_dtypes=[partial_dtype, mx.float32],
    )
    if not is_split:
        return partials
    return merge(
        inputs=[partials, log_sums, row_starts],
        template=[("T", queries.dtype), ("HEAD_SIZE", spec.value_size)],
        grid=(_MERGE_THREADS, spec.query_heads, rows),
        threadgroup=(_MERGE_THREADS, 1, 1),
        output_shapes=[(rows, width)],
        output_dtypes=[queries.dtype],
    )[0]
