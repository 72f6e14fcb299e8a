"""The decode kernel and its merge, against NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.ops.base import Span
from mlxserve.ops.metal.decode import HEAD_SIZES, MAX_GROUP_HEADS, plan_decode
from tests.metal.cases import ROUNDING, assert_decode_matches_numpy, make_spec
from tests.metal.faults import Fault, with_fault

pytestmark = pytest.mark.metal


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize(
    ("group", "head_size"),
    # Heads of 512 are slow to emulate, so they get the groups at the edges of their blocks of 8.
    [
        (group, size)
        for size in HEAD_SIZES
        for group in (range(1, MAX_GROUP_HEADS + 1) if size < 512 else (1, 8, 9, 16))
    ],
)
def test_every_shape_with_and_without_the_merge(group, head_size, dtype):
    spec = make_spec(group=group, head_size=head_size)
    assert assert_decode_matches_numpy(spec, dtype, [3, 90]).partition_count == 2
    assert assert_decode_matches_numpy(spec, dtype, [261, 20]).partition_count > 2


@pytest.mark.parametrize(
    ("group", "head_size", "dtype"),
    [(3, 64, mx.float32), (8, 128, mx.bfloat16), (9, 256, mx.float16)],
    ids=str,
)
def test_an_int8_pool_is_read_packed(group, head_size, dtype):
    spec = make_spec(group=group, head_size=head_size, int8_kv=True)
    assert_decode_matches_numpy(spec, dtype, [1, 15, 16, 17, 90])
    assert_decode_matches_numpy(spec, dtype, [261, 20])


@pytest.mark.parametrize("page_tokens", [16, 32, 64, 128, 256])
def test_lengths_at_page_and_partition_edges(page_tokens):
    edges = {page_tokens, 2 * page_tokens, 64, 128, 256, 384}
    lengths = sorted(edge + step for edge in edges for step in (-1, 0, 1))
    spec = make_spec(group=3, kv_heads=3, page_tokens=page_tokens)
    assert_decode_matches_numpy(spec, mx.float32, lengths)
    assert_decode_matches_numpy(spec, mx.float32, [length for length in lengths if length <= 256])


def test_every_length_within_a_round_of_tiles():
    assert_decode_matches_numpy(make_spec(kv_heads=1), mx.float32, range(1, 82))


@pytest.mark.parametrize("rows", [1, 7, 8, 9])
@pytest.mark.parametrize("deepest", [10, 600])
def test_batch_sizes(rows, deepest):
    lengths = [deepest, *np.random.default_rng(rows).integers(1, deepest, rows - 1).tolist()]
    assert_decode_matches_numpy(make_spec(), mx.bfloat16, lengths)


def test_a_deep_row_beside_shallow_ones():
    plan = assert_decode_matches_numpy(make_spec(kv_heads=8, group=2), mx.float16, [5, 8300, 200])
    first_position, end_position = plan.partitions.reshape(-1, 4)[1, 2:].tolist()
    assert end_position - first_position > 128
    assert plan.partition_count > 34


@pytest.mark.parametrize("lengths", [[200], [700]])
def test_scores_far_beyond_the_range_of_exp(lengths):
    assert_decode_matches_numpy(make_spec(), mx.float32, lengths, sharpness=300.0)


def test_offsets_beyond_32_bits(monkeypatch):
    # Moving the pool's start back by 2**33 elements stands in for allocating them.
    moved = Fault("paged_decode", "return pool + ", "return pool - (ulong(1) << 33) + ")
    monkeypatch.setattr(mx.fast, "metal_kernel", with_fault(moved))
    spec = make_spec()
    page_elements = spec.page_tokens * 2 * spec.kv_heads * spec.head_size
    assert_decode_matches_numpy(spec, mx.float16, [40], first_page=2**33 // page_elements)


@pytest.mark.parametrize("lengths", [[131072], [131072] + [40] * 63, [32768] * 64])
def test_partitions_fill_a_gpu_and_stay_few_at_any_depth(lengths):
    spec = make_spec(group=8, kv_heads=4)
    plan = plan_decode(spec, [Span(n - 1, 1, np.zeros(n // 16 + 1, np.int32)) for n in lengths])
    assert 400 <= plan.partition_count * spec.kv_heads <= 512 + len(lengths) * spec.kv_heads
