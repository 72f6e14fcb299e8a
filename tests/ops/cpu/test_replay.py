"""Recorded layers against the same layers run op by op."""

import sys

import numpy as np
import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.models.decoder import Decoder, attention_spec
from mlxserve.ops.base import Span
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.weights.loader import Loader
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")


@pytest.fixture(scope="module", params=[{}, tiny.MOE, tiny.GRANITE], ids=["dense", "moe", "granite"])
def model(request, tmp_path_factory):
    checkpoint = open_checkpoint(tiny.write_model(tmp_path_factory.mktemp("replay"), **request.param))
    ops = CpuOps(None, threads=2)
    return Decoder(checkpoint.config, Loader(checkpoint, ops, 4, lambda progress: None), ops)


def test_replayed_steps_equal_eager_ones_to_the_last_bit(model):
    ops, spec, rng = model.ops, attention_spec(model.config, 16), np.random.default_rng(0)
    replay = ops.chain(model.layers)
    eager_caches, caches = ([ops.new_cache(spec, 1) for _ in model.layers] for _ in range(2))
    start, results = 0, []
    for count in (1, 40, 1, 3, 16, 1, 17, 3):
        pages = -(-(start + count) // 16)
        for cache in eager_caches + caches:
            cache.grow(pages)
        plan = ops.plan(spec, [Span(start, count, np.arange(pages, dtype=np.int32))])
        expected = x = rng.standard_normal((count, model.config.hidden_size), np.float32)
        for layer, cache in zip(model.layers, eager_caches, strict=True):
            expected = layer(ops, expected, cache, plan)
        results.append((replay(x, caches, plan), expected))
        start += count
    # Only now, so that a result which a later step overwrites would show.
    for actual, expected in results:
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(actual, expected)


def test_more_layers_take_no_more_buffers(model):
    ops, spec = model.ops, attention_spec(model.config, 16)
    plan = ops.plan(spec, [Span(0, 512, np.arange(32, dtype=np.int32))])
    x, cache = np.ones((512, model.config.hidden_size), np.float32), ops.new_cache(spec, 32)

    def peak_bytes(count):
        return ops.peak_bytes(lambda: ops.chain(model.layers[:1] * count)(x, [cache] * count, plan))

    assert peak_bytes(8) < 1.1 * peak_bytes(2)
