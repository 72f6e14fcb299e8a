"""Recorded layers against the same layers run op by op."""

import sys

import numpy as np
import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import AttentionSpec, Span, run_layers
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.weights.loader import Loader
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")


@pytest.fixture(scope="module", params=[{}, tiny.MOE, tiny.GRANITE], ids=["dense", "moe", "granite"])
def model(request, tmp_path_factory):
    checkpoint = open_checkpoint(tiny.write_model(tmp_path_factory.mktemp("replay"), **request.param))
    ops = CpuOps(None, threads=2)
    return Decoder(checkpoint.config, Loader(checkpoint, ops, 4, lambda progress: None), ops, 16)


def test_replayed_steps_equal_eager_ones_to_the_last_bit(model):
    ops, spec, rng = model.ops, model.stack.specs[0], np.random.default_rng(0)
    replay = ops.chain(model.stack.layers)
    eager_caches, caches = ([ops.new_cache(spec, 1) for _ in model.stack.layers] for _ in range(2))
    start, results = 0, []
    for count in (1, 40, 1, 3, 16, 1, 17, 3):
        pages = -(-(start + count) // 16)
        for cache in eager_caches + caches:
            cache.grow(pages)
        plan = ops.plan(spec, [Span(start, count, np.arange(pages, dtype=np.int32))])
        expected = x = rng.standard_normal((count, model.config.hidden_size), np.float32)
        for layer, cache in zip(model.stack.layers, eager_caches, strict=True):
            expected = layer(ops, expected, cache, plan, None)
        results.append((replay(x, caches, [plan] * len(caches), [None] * len(caches)), expected))
        start += count
    assert replay.is_recordable
    # Only now, so that a result which a later step overwrites would show.
    for actual, expected in results:
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(actual, expected)


def test_more_layers_take_no_more_buffers(model):
    ops, spec = model.ops, model.stack.specs[0]
    plan = ops.plan(spec, [Span(0, 512, np.arange(32, dtype=np.int32))])
    x, cache = np.ones((512, model.config.hidden_size), np.float32), ops.new_cache(spec, 32)

    def peak_bytes(count):
        return ops.peak_bytes(
            lambda: ops.chain(model.stack.layers[:1] * count)(
                x, [cache] * count, [plan] * count, [None] * count
            )
        )

    assert peak_bytes(8) < 1.1 * peak_bytes(2)


def small_spec(query_heads, kv_heads):
    return AttentionSpec(query_heads, kv_heads, 16, 16, 0.25, np.linspace(1, 0.1, 8, dtype=np.float32))


def assert_chain_equals_loop(layers, specs, width):
    ops, rng = CpuOps(None, threads=1), np.random.default_rng(0)
    replay = ops.chain(layers)
    caches, eager_caches = ([ops.new_cache(spec, 1) for spec in specs] for _ in range(2))
    for start in range(0, 6, 2):
        plans = [ops.plan(spec, [Span(start, 2, np.zeros(1, np.int32))]) for spec in specs]
        x = rng.standard_normal((2, width), np.float32)
        expected = run_layers(ops, layers, x.copy(), eager_caches, plans, [None] * len(layers))
        np.testing.assert_array_equal(replay(x, caches, plans, [None] * len(layers)), expected)
    return replay


def test_each_layer_is_replayed_with_its_own_plan():
    layers = [lambda ops, x, cache, plan, _: ops.attention(x, None, cache, plan)] * 2
    assert assert_chain_equals_loop(layers, [small_spec(4, 2), small_spec(2, 1)], 128).is_recordable


OWN_WORK = {
    "a function": lambda x, plan: np.tanh(x),
    "a plain sum": lambda x, plan: x + x,
    "a multiple": lambda x, plan: 2 * x,
    "a vector": lambda x, plan: x + np.arange(64, dtype=np.float32) * x,
    "a slice": lambda x, plan: x[:, ::-1],
    "a method": lambda x, plan: x.clip(0, 1),
    "a comparison": lambda x, plan: x + float(np.any(x != 0)) * x,
    "the positions": lambda x, plan: x + float(plan.positions[0]) * x,
}


@pytest.mark.parametrize("work", OWN_WORK)
def test_a_layer_that_cannot_be_recorded_runs_op_by_op(work):
    def layer(ops, x, cache, plan, _):
        return ops.attention(OWN_WORK[work](x, plan), None, cache, plan)

    assert not assert_chain_equals_loop([layer], [small_spec(2, 1)], 64).is_recordable
