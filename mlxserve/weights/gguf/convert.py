"""Reads rows of a GGUF tensor straight into their final MLX arrays, as blocks or converted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS
from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix, Ops
from mlxserve.ops.gguf_blocks import are_finite
from mlxserve.weights.gguf import blocks
from mlxserve.weights.gguf.bits import Bytes, Floats, bit_stream
from mlxserve.weights.gguf.blocks import Groups
from mlxserve.weights.gguf.rows import TensorRows
from mlxserve.weights.reader import FLOAT_TYPES

# Blocks that are only copied need no band that stays in the cache, and small ones cost more calls.
_KEPT_BAND_WEIGHTS = 2**22


@dataclass(frozen=True)
class Target:
    """Says which affine format a GGML type becomes, and whether that loses anything."""

    bits: int
    group_size: int
    unpack: Callable[[Bytes], Groups] | None = None
    """None for a type that is decoded to floats and quantised again."""
    exact: bool = False


_EXACT = {
    "Q4_0": blocks.q4_0,
    "Q4_1": blocks.q4_1,
    "Q4_K": blocks.q4_k,
    "Q5_0": blocks.q5_0,
    "Q5_1": blocks.q5_1,
    "Q5_K": blocks.q5_k,
    "Q8_0": blocks.q8_0,
    "IQ4_NL": blocks.iq4_nl,
    "TQ1_0": blocks.tq1_0,
    "TQ2_0": blocks.tq2_0,
}
_MERGED = {
    "Q6_K": blocks.q6_k,
    "Q3_K": blocks.q3_k,
    "IQ4_XS": blocks.iq4_xs,
}

TARGETS = {
    kind: Target(form.bits, form.group_size, (_EXACT | _MERGED).get(kind), exact=kind in _EXACT)
    for kind, form in LOADED_FORMATS.items()
    if form.mode == "affine"
}


class _Buffer:
    """Holds an MLX array that threads fill through NumPy, since MLX must stay on the main thread."""

    def __init__(self, rows: int, row_bytes: int, dtype: mx.Dtype) -> None:
        self.array = mx.zeros((rows, row_bytes // dtype.size), dtype)
        mx.eval(self.array)
        # NumPy has no bfloat16. Neither view copies.
        self._bytes = np.asarray(self.array.view(mx.uint8))

    def write(self, band: slice, values: NDArray[Any]) -> None:
        self._bytes[band] = values.reshape(-1).view(np.uint8).reshape(-1, self._bytes.shape[1])


def read_floats(rows: TensorRows) -> mx.array:
    buffer = _Buffer(len(rows), rows.row_bytes, FLOAT_TYPES[rows.entry.dtype])
    rows.for_each(buffer.write)
    return buffer.array


def read_blocks(rows: TensorRows) -> Matrix:
    kind, buffer = rows.entry.dtype, _Buffer(len(rows), rows.row_bytes, mx.uint8)

    def keep(band: slice, data: Bytes) -> None:
        if not are_finite(data, kind):
            raise _not_finite(rows)
        buffer.write(band, data)

    rows.for_each(keep, _KEPT_BAND_WEIGHTS)
    return Matrix.of_blocks(buffer.array, kind)


def read_mxfp4(rows: TensorRows) -> Matrix:
    form = LOADED_FORMATS["MXFP4"]
    weight = _Buffer(len(rows), rows.width * form.bits // 8, mx.uint32)
    scales = _Buffer(len(rows), rows.width // form.group_size, mx.uint8)

    def repack(band: slice, data: Bytes) -> None:
        codes, exponents = blocks.mxfp4(data.reshape(-1, rows.block_bytes))
        # The highest exponent stands for NaN, and the two below it overflow with the largest codes.
        _require_finite(np.ldexp(np.float32(6), exponents.max(keepdims=True).astype(np.int32) - 127), rows)
        weight.write(band, bit_stream(codes, form.bits))
        scales.write(band, exponents)

    rows.for_each(repack)
    return Matrix(weight.array, scales.array, None, form.bits, form.group_size, mode=form.mode)


def read_affine(rows: TensorRows, target: Target, ops: Ops, row_scales: Floats | None = None) -> Matrix:
    """`row_scales` is [rows, 1], and is only for a type that is decoded to floats."""
    dtype = ops.kv_dtype
    scale_row_bytes = rows.width // target.group_size * dtype.size
    weight = _Buffer(len(rows), rows.width * target.bits // 8, mx.uint32)
    scales, biases = _Buffer(len(rows), scale_row_bytes, dtype), _Buffer(len(rows), scale_row_bytes, dtype)

    def store(band: slice, stream: NDArray[Any], exact_scales: Floats, exact_biases: Floats) -> None:
        stored_scales, rounded_scales = _rounded(exact_scales, dtype)
        # The middle code keeps its value, so a rounded scale errs least where most weights are.
        shift = (exact_scales - rounded_scales) * np.float32(2 ** (target.bits - 1))
        stored_biases, rounded_biases = _rounded(exact_biases + shift, dtype)
        _require_finite(rounded_biases, rows)
        weight.write(band, stream)
        scales.write(band, stored_scales)
        biases.write(band, stored_biases)

    if unpack := target.unpack:

        def repack(band: slice, data: Bytes) -> None:
            groups = unpack(data.reshape(-1, rows.block_bytes))
            store(band, bit_stream(groups.codes, target.bits), groups.scales, groups.biases)

        rows.for_each(repack)
    else:
        for band, values in rows.map(lambda band, data: (band, gguf.quants.dequantize(data, rows.kind))):
            if row_scales is not None:
                values *= row_scales[band]
            _require_finite(values, rows)
            piece = ops.quantize(Matrix(mx.array(values)), target.bits, target.group_size)
            store(band, *map(np.asarray, (piece.weight, piece.scales, piece.biases)))
    return Matrix(weight.array, scales.array, biases.array, target.bits, target.group_size)


def _rounded(values: Floats, dtype: mx.Dtype) -> tuple[NDArray[Any], Floats]:
    """Return the values as `dtype` stores them, and what they then are."""
    if dtype == mx.bfloat16:
        stored = gguf.quants.BF16.quantize_blocks(values.reshape(1, -1))
        return stored, gguf.quants.BF16.dequantize_blocks(stored).reshape(values.shape)
    floats = values.astype(np.float16) if dtype == mx.float16 else values
    return floats, floats.astype(np.float32, copy=False)


def _require_finite(values: Floats, rows: TensorRows) -> None:
    if not np.isfinite(values).all():
        raise _not_finite(rows)


def _not_finite(rows: TensorRows) -> UserError:
    return UserError(
        f"{rows.entry.path}: {rows.name} holds weights that are infinite or not numbers, so the file is "
        "damaged. Download it again."
    )
