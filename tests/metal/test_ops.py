"""MetalOps against the plain MLX ops, over whole steps."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.ops.base import HeadNorms, Matrix, Span
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.metal.decode import unsupported_reason
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.mlx.ops import MlxOps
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


def test_a_step_takes_one_dispatch_and_merges_only_when_deep(dispatched):
    run_steps(MetalOps(mx.float32, KernelChoice(frozenset({"attention"}))), make_spec())
    assert dispatched == ["paged_decode"] + ["paged_decode", "merge_partitions"] * 2


def test_short_spans_gather_nothing():
    spans = [Span(500, count, np.arange(40, dtype=np.int32)) for count in (1, 9, 16, 17)]
    plan = MetalOps(mx.float32).plan(make_spec(), spans)
    assert plan.decode.row_count == 26
    assert [gather.rows for gather in plan.gathers] == [slice(26, 43)]


def run_experts(ops, tokens):
    rng = np.random.default_rng(0)

    def random(*shape):
        return mx.array(rng.normal(size=shape) / shape[-1] ** 0.5).astype(mx.float32)

    x, logits = random(tokens, 64) * 8, random(tokens, 32) * 8
    gate_up, down = (ops.load_experts([ops.quantize(Matrix(random(32, n, 64)), 4, 64)]) for n in (128, 64))
    routing = ops.route(logits, 4, True)
    inner = ops.swiglu(ops.expert_linear(x, gate_up, routing, per_token=True))
    return to_numpy(ops.combine(ops.expert_linear(inner, down, routing, per_token=False), routing, x))


@pytest.mark.parametrize("tokens", [1, 20, 40])
@pytest.mark.parametrize(
    ("verified", "files"),
    [
        ({"route", "swiglu", "combine"}, ["route_experts", "sort_pairs", "swiglu", "combine_experts"]),
        ({"route"}, ["route_experts", "sort_pairs"]),
        ({"combine"}, ["combine_experts"]),
    ],
)
def test_experts_equal_the_plain_ops_with_any_mix_of_kernels_and_fallbacks(
    verified, files, tokens, dispatched
):
    got = run_experts(MetalOps(mx.float32, KernelChoice(frozenset(verified))), tokens)
    np.testing.assert_allclose(got, run_experts(MlxOps(mx.float32), tokens), atol=1e-4, equal_nan=False)
    assert dispatched == [name for name in files if name != "sort_pairs" or tokens == 20]


def test_logits_that_are_not_numbers_still_give_real_experts():
    logits = mx.array([[mx.nan] * 40, [-mx.inf] * 39 + [mx.nan]])
    assert MetalOps(mx.float32).route(logits, 4, True).experts.tolist() == [0, 1, 2, 3] * 2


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


def reason_against(query_heads, kv_heads, head_size, latent_size=0):
    spec = make_spec(kv_heads=kv_heads, head_size=head_size, latent_size=latent_size)
    return unsupported_reason(replace(spec, query_heads=query_heads))


@pytest.mark.parametrize(
    "shape", [(9, 3, 64), (32, 4, 128), (16, 1, 256), (8, 8, 64), (16, 2, 512), (128, 1, 576, 512)]
)
def test_supported_shapes(shape):
    assert reason_against(*shape) is None


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((8, 2, 96), "is 96"),
        ((34, 2, 64), "34 for 2"),
        ((9, 2, 64), "9 for 2"),
        ((4, 1, 48, 32), "a latent of 32"),
    ],
)
def test_unsupported_shapes_name_the_cause(shape, cause):
    assert cause in reason_against(*shape)


def test_an_unsupported_shape_takes_the_fallbacks(dispatched):
    spec = make_spec(head_size=32)
    np.testing.assert_array_equal(run_steps(MetalOps(mx.float32), spec), run_steps(MlxOps(mx.float32), spec))
    assert not dispatched
