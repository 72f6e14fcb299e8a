"""How often decode attention loads each byte of the pool. With -s, the tests print the counts."""

import functools
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.ops.metal.checks import attention as checks
from mlxserve.ops.metal.checks.case import Case
from mlxserve.ops.metal.registry import WIDE_ATTENTION, load_programs
from tests.emulator import metal_kernel
from tests.emulator.dispatch import Reads
from tests.metal.cases import SHAPE, assert_decode_matches_numpy, make_spec
from tests.metal.test_emulator import run

pytestmark = pytest.mark.metal


def test_the_emulator_counts_every_load_of_every_thread():
    reads = Reads("x")
    run("y[i] = x[i / 2] + x[i / 2] + reinterpret_cast<const device float4*>(x)[15].x;", reads=reads)
    [counts] = reads.dispatches
    assert counts.tolist() == np.repeat([4] * 32 + [0] * 28 + [64] * 4, 4).tolist()


def loads_per_byte(monkeypatch, group, int8_kv, depth):
    """Over the bytes of the context, of which each must be loaded, and no other."""
    reads = Reads("pool")
    monkeypatch.setattr(mx.fast, "metal_kernel", functools.partial(metal_kernel, reads=reads))
    spec = make_spec(group=group, kv_heads=1, head_size=128, int8_kv=int8_kv)
    assert_decode_matches_numpy(spec, mx.bfloat16, [depth])
    [counts] = reads.dispatches
    assert np.count_nonzero(counts) == depth * 2 * (128 + 4 if int8_kv else 128 * 2)
    mean = counts.sum() / np.count_nonzero(counts)
    print(f"group of {group}, {'int8' if int8_kv else '16-bit'}, depth {depth}: {mean:.3f} loads a byte")
    return mean


@pytest.mark.parametrize("int8_kv", [False, True])
def test_a_group_of_8_loads_each_byte_once(int8_kv, monkeypatch):
    assert loads_per_byte(monkeypatch, 8, int8_kv, 2048) == 1
    # The last token stands in for the rest of its tile, which counts most just past the first tile.
    assert loads_per_byte(monkeypatch, 8, int8_kv, 17) <= 2


def test_a_group_of_16_loads_each_byte_twice(monkeypatch):
    assert loads_per_byte(monkeypatch, 16, False, 320) == 2


@pytest.mark.parametrize("int8_kv", [False, True])
def test_all_20_heads_of_glm_share_one_load_of_each_latent(int8_kv, monkeypatch):
    reads = Reads("pool")
    monkeypatch.setattr(mx.fast, "metal_kernel", functools.partial(metal_kernel, reads=reads))
    shape = replace(SHAPE, query_heads=20, kv_heads=1, head_size=576, latent_size=512, int8_kv=int8_kv)
    checks._attention(load_programs([WIDE_ATTENTION]), Case(shape, 1), shape.spec, [320], 0)
    [counts] = reads.dispatches
    # Each simdgroup loads the four bytes of a scale for itself.
    assert np.count_nonzero(counts == 1) == 320 * 576 * (1 if int8_kv else 2)
    assert np.count_nonzero(counts > 1) == 320 * 8 * int8_kv
