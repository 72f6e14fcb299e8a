"""MetalOps against the plain MLX ops, over whole steps."""

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.ops.base import HeadNorms, Span
from mlxserve.ops.metal import MetalOps, unsupported_reason
from mlxserve.ops.mlx import MlxOps
from tests.metal.cases import make_spec, shuffled_tables, to_numpy

pytestmark = pytest.mark.metal

# For each step, (sequence, tokens) in row order.
STEPS = [
    [(0, 255), (1, 15)],
    [(0, 1), (1, 1), (2, 1), (3, 20)],
    [(0, 3), (1, 1), (3, 13), (2, 2)],
    [(3, 1), (2, 1), (1, 1), (0, 1)],
]


def run_steps(ops, spec):
    rng = np.random.default_rng(0)

    def random(*shape):
        return mx.array(rng.normal(size=shape)).astype(ops.kv_dtype)

    tables, pages = shuffled_tables(rng, [260, 20, 5, 35], spec.page_tokens)
    cache = ops.new_cache(spec, pages)
    cache.slots = mx.full((*cache.slots.shape[:2], cache.slots[0, 0].nbytes), 255, mx.uint8).view(
        cache.slots.dtype
    )  # NaN
    norms = HeadNorms(random(spec.head_size), random(spec.head_size), 1e-6)
    computed, outputs = [0] * len(tables), []
    for step in STEPS:
        spans = [Span(computed[sequence], count, tables[sequence]) for sequence, count in step]
        qkv = random(sum(count for _, count in step), (spec.query_heads + 2 * spec.kv_heads) * spec.head_size)
        outputs.append(to_numpy(ops.attention(qkv, norms, cache, ops.plan(spec, spans))))
        for sequence, count in step:
            computed[sequence] += count
    return np.concatenate(outputs)


# MLX's own attention rounds its scores to 16 bits on a CPU, and its float32 is less exact on some GPUs.
@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 5e-3), (mx.bfloat16, 6e-2)], ids=str)
@pytest.mark.parametrize(("group", "head_size", "int8_kv"), [(3, 64, False), (9, 128, False), (3, 64, True)])
def test_mixed_steps_equal_the_plain_ops(group, head_size, int8_kv, dtype, tolerance):
    spec = make_spec(group=group, head_size=head_size, int8_kv=int8_kv)
    np.testing.assert_allclose(
        run_steps(MetalOps(dtype), spec), run_steps(MlxOps(dtype), spec), atol=tolerance, equal_nan=False
    )


def test_a_step_takes_one_dispatch_and_merges_only_when_deep(monkeypatch):
    make_kernel, dispatched = mx.fast.metal_kernel, []

    def recording(**definition):
        kernel = make_kernel(**definition)
        return lambda **call: dispatched.append(definition["name"]) or kernel(**call)

    monkeypatch.setattr(mx.fast, "metal_kernel", recording)
    run_steps(MetalOps(mx.float32), make_spec())
    assert dispatched == ["paged_decode"] + ["paged_decode", "merge_partitions"] * 2


@pytest.mark.parametrize("int8_kv", [False, True])
def test_decoding_does_not_copy_the_pool(int8_kv):
    ops, spec = MetalOps(mx.float32), make_spec(int8_kv=int8_kv)
    cache = ops.new_cache(spec, pages=2048)
    qkv = mx.ones((1, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size))

    def decode():
        for position in range(254, 259):
            plan = ops.plan(spec, [Span(position, 1, np.arange(17, dtype=np.int32))])
            attended = ops.attention(qkv, None, cache, plan)
            ops.wait()
            ops.submit([attended], [cache])

    assert ops.peak_bytes(decode) < cache.nbytes / 10


@pytest.mark.parametrize("shape", [(9, 3, 64), (32, 4, 128), (16, 1, 256), (8, 8, 64)])
def test_supported_shapes(shape):
    assert unsupported_reason(*shape) is None


@pytest.mark.parametrize(
    ("shape", "cause"), [((8, 2, 96), "is 96"), ((34, 2, 64), "34 for 2"), ((9, 2, 64), "9 for 2")]
)
def test_unsupported_shapes_name_the_cause(shape, cause):
    assert cause in unsupported_reason(*shape)


def test_planning_an_unsupported_shape_is_an_error():
    with pytest.raises(ValueError, match="head sizes"):
        MetalOps(mx.float32).plan(make_spec(head_size=32), [Span(0, 1, np.zeros(1, np.int32))])
