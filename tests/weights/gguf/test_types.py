"""Every GGML type, against the `gguf` package's decoders and against the floats that were quantised."""

from collections import defaultdict

import gguf
import mlx.core as mx
import numpy as np
import pytest

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.weights.gguf import rows
from mlxserve.weights.gguf.convert import TARGETS, read_affine, read_mxfp4
from mlxserve.weights.reader import FLOAT_TYPES
from tests import llama_cpp, to_gguf
from tests.weights.gguf.support import ALL_OPS, floats_of, rewrite

Kind = gguf.GGMLQuantizationType
EXACT = [name for name, target in TARGETS.items() if target.exact]
SHAPE = (32, 512)
# Normal weights, heavy tails, and weights so small that float16 scales are subnormal.
SAMPLES = {
    "attn_q": lambda rng: rng.normal(0, 0.02, SHAPE),
    "attn_k": lambda rng: rng.standard_t(5, SHAPE) * 0.02,
    "attn_v": lambda rng: rng.normal(0, 0.001, SHAPE),
}


def converted(tmp_path, name, data, ops):
    """`data` is [rows, bytes] of one type."""
    path = tmp_path / "tensor"
    path.write_bytes(data.tobytes())
    shape = gguf.quant_shape_from_byte_shape(data.shape, Kind[name])
    source = rows.TensorRows(
        "tensor", TensorEntry(path, name, shape, 0, data.nbytes), np.arange(len(data)), shape[1]
    )
    matrix = read_affine(source, TARGETS[name], ops)
    assert matrix.scales.dtype == matrix.biases.dtype == ops.kv_dtype
    return floats_of(matrix)


def random_blocks(name, count):
    """Any bytes whose scales are moderate."""
    data = np.random.default_rng(0).integers(
        0, 256, (20 * count, gguf.GGML_QUANT_SIZES[Kind[name]][1]), np.uint8
    )
    with np.errstate(all="ignore"):
        largest = abs(gguf.quants.dequantize(data, Kind[name])).max(axis=1)
    return data[(largest > 1e-3) & (largest < 1e3)][:count]


def can_decode(kind):
    try:
        gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def test_every_type_that_the_gguf_package_decodes_is_read():
    assert {kind.name for kind in Kind if can_decode(kind)} == {*TARGETS, "MXFP4", *FLOAT_TYPES}


@pytest.mark.parametrize("name", EXACT)
def test_repacking_is_exact(name, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_BAND_WEIGHTS", 2000)
    # Three blocks a row make widths that are no multiple of 64.
    data = random_blocks(name, 3 * 101).reshape(101, -1)
    expected = gguf.quants.dequantize(data, Kind[name])
    np.testing.assert_array_equal(converted(tmp_path, name, data, MlxOps(mx.float32)), expected)


def test_mxfp4_keeps_its_codes_and_exponents(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (9, 4, 17), np.uint8)
    data[..., 0] = data[..., 0] // 4 + 96
    (path := tmp_path / "tensor").write_bytes(data.tobytes())
    entry = TensorEntry(path, "MXFP4", (9, 128), 0, data.nbytes)
    matrix = read_mxfp4(rows.TensorRows("tensor", entry, np.arange(9), 128))
    values = mx.dequantize(matrix.weight, matrix.scales, mode="mxfp4", dtype=mx.float32)
    np.testing.assert_array_equal(np.array(values), gguf.quants.dequantize(data.reshape(9, -1), Kind.MXFP4))


@pytest.mark.parametrize("name", TARGETS)
def test_blocks_of_zeros_stay_zero(name, tmp_path):
    data = np.zeros((2, gguf.GGML_QUANT_SIZES[Kind[name]][1]), np.uint8)
    assert abs(converted(tmp_path, name, data, MlxOps(mx.float16))).max() < 1e-6


def write_uniform_importance(path, names):
    """llama-quantize makes its smallest types only with an importance matrix."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["uniform"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name in names:
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, SHAPE[1]), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    to_gguf.save(writer)
    return path


@pytest.fixture(scope="module")
def quantised_samples(tmp_path_factory, tiny_qwen3):
    """(floats, llama-quantize's blocks) by type. A layer for each type lets one run make them all."""
    folder, rng = tmp_path_factory.mktemp("types"), np.random.default_rng(0)
    samples = {
        f"blk.{layer}.{module}.weight": draw(rng).astype(np.float32)
        for layer in range(len(TARGETS))
        for module, draw in SAMPLES.items()
    }
    template = to_gguf.convert(tiny_qwen3, folder / "tiny.gguf")
    floats = rewrite(template, folder / "floats.gguf", lambda _: samples, {"qwen3.block_count": len(TARGETS)})
    flags = ["--imatrix", write_uniform_importance(folder / "importance.gguf", samples)]
    for layer, name in enumerate(TARGETS):
        flags += ["--tensor-type", rf"blk\.{layer}\.={name.lower()}"]
    by_type = defaultdict(list)
    for tensor in gguf.GGUFReader(llama_cpp.quantize(floats, folder / "all.gguf", "Q8_0", *flags)).tensors:
        by_type[tensor.tensor_type.name].append((samples[tensor.name], np.array(tensor.data)))
    return by_type


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_the_error_is_within_a_tenth_of_the_types_own(name, quantised_samples, tmp_path):
    assert len(quantised_samples[name]) == len(SAMPLES)
    for floats, data in quantised_samples[name]:
        own_error = np.linalg.norm(gguf.quants.dequantize(data, Kind[name]) - floats)
        for ops in (each(dtype) for each in ALL_OPS for dtype in FLOAT_TYPES.values()):
            ratio = np.linalg.norm(converted(tmp_path, name, data, ops) - floats) / own_error
            assert 0.95 < ratio < 1.1, (ops.backend, ops.kv_dtype)
