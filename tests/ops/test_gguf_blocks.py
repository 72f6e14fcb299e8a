"""Each implementation's products with GGUF's blocks, against the `gguf` package's decoders."""

import functools
import sys

import gguf
import mlx.core as mx
import numpy as np
import pytest

from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.ops.base import Matrix
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.ops.gguf_blocks import are_finite, random_blocks
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.mlx.ops import MlxOps
from tests.cpu_kernels.emulation import INSTRUCTION_SETS, select
from tests.emulator import metal_available, metal_kernel
from tests.emulator.dispatch import Reads

EXPERTS, OUTPUTS, INPUTS = 3, 70, 768
# The emulator compiles each type anew, and the loops are the same for all.
QUICK_ON_METAL = ("Q4_K", "Q6_K")


@pytest.fixture
def ops(request, monkeypatch, tmp_path_factory):
    if request.param in INSTRUCTION_SETS:
        with select(request.param, monkeypatch, tmp_path_factory.getbasetemp()):
            yield CpuOps(None, threads=2)
    else:
        with metal_available():
            yield {"mlx": MlxOps, "metal": MetalOps}[request.param](mx.float32)


def on(kind, name):
    marks = [pytest.mark.metal, *[pytest.mark.slow] * (kind not in QUICK_ON_METAL)] * (name == "metal")
    return pytest.param(kind, name, marks=marks)


def whole_rows(rng, rows):
    """The CPU kernels' rounding to 8 bits keeps these exactly, even where it bounds the sums of pairs."""
    x = rng.integers(-63, 64, (rows, INPUTS // 32, 32))
    x[..., 0], x[..., 8] = 127, 0
    return (x * 2.0 ** rng.integers(-9, -5, (rows, INPUTS // 32, 1))).reshape(rows, INPUTS).astype(np.float32)


def assert_close(actual, expected):
    actual = np.array(actual).reshape(expected.shape)
    assert np.abs(actual - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("kind", "ops"),
    [on(kind, name) for name in ("mlx", "metal", *INSTRUCTION_SETS) for kind in BLOCK_TYPES],
    indirect=["ops"],
)
def test_embeddings_layers_and_experts_equal_the_decoded_weights(kind, ops):
    rng, array = np.random.default_rng(0), ops.xp.array
    stored = random_blocks(rng, kind, EXPERTS, OUTPUTS, INPUTS)
    weights = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[kind]).astype(np.float64)
    layer = ops.load_linear([Matrix.of_blocks(mx.array(part), kind) for part in np.split(stored[0], [9])])
    stack = ops.load_experts([Matrix.of_blocks(mx.array(stored), kind)])
    assert (layer.nbytes, stack.nbytes) == (stored[0].nbytes, stored.nbytes)

    tokens = np.int32([69, 0, 17, 64])
    assert_close(ops.embed(array(tokens), layer), weights[0, tokens])
    for rows in (1, 3, 40):
        x, logits = whole_rows(rng, rows), rng.standard_normal((rows, EXPERTS), np.float32)
        assert_close(ops.linear(array(x), layer), x @ weights[0].T)
        routing = ops.route(array(logits), 2, True)
        shares = np.exp(logits) * (logits > logits.min(axis=1, keepdims=True))
        expected = np.einsum("te,ti,eoi->to", shares / shares.sum(axis=1, keepdims=True), x, weights)
        assert_close(ops.combine(ops.expert_linear(array(x), stack, routing, True), routing), expected)
    for rows in (1, 7):
        x = whole_rows(rng, rows * EXPERTS).reshape(rows, EXPERTS, INPUTS)
        expected = np.einsum("thi,hoi->tho", x, weights)
        assert_close(ops.head_linear(array(x.reshape(rows, -1)), stack, EXPERTS), expected)


@pytest.mark.metal
@pytest.mark.parametrize("kind", QUICK_ON_METAL)
@pytest.mark.parametrize("rows", [1, 3, 16])
def test_a_decode_step_loads_each_byte_once(kind, rows, monkeypatch):
    reads = Reads("weight")
    monkeypatch.setattr(mx.fast, "metal_kernel", functools.partial(metal_kernel, reads=reads))
    ops, stored = MetalOps(mx.float32), random_blocks(np.random.default_rng(0), kind, OUTPUTS, INPUTS)
    with mx.stream(mx.cpu):
        mx.eval(
            ops.linear(mx.ones((rows, INPUTS)), ops.load_linear([Matrix.of_blocks(mx.array(stored), kind)]))
        )
    [counts] = reads.dispatches
    assert counts.tolist() == [1] * stored.nbytes


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_block_is_finite_if_its_weights_are(kind):
    rng, ggml_type = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    blocks = rng.integers(0, 256, (200, gguf.GGML_QUANT_SIZES[ggml_type][1]), np.uint8)
    expected = np.isfinite(gguf.quants.dequantize(blocks, ggml_type)).all(axis=1)
    assert not expected.all()
    assert [are_finite(block, kind) for block in blocks] == expected.tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")
@pytest.mark.parametrize(
    ("inputs", "row_bytes", "words"), [(128, 72, "whole blocks"), (512, 144, "weight has shape")]
)
def test_the_cpu_kernels_refuse_blocks_that_the_array_cannot_hold(inputs, row_bytes, words):
    from mlxserve.ops import _cpu

    context, form = _cpu.new_context(_cpu.instruction_sets()[0], 1), (64, inputs, 4, 256, 0, 112)
    with pytest.raises(ValueError, match=words):
        _cpu.pack(context, *form, np.empty(64 * 288, np.uint8), np.zeros((64, row_bytes), np.uint8))
