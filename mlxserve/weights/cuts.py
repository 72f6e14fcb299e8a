"""Reads a part of a tensor, for a rank that holds no more of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB
from mlxserve.ops.base import Matrix

_BAND_BYTES = 4 * MIB
_TYPES = {
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "U32": mx.uint32,
    "U8": mx.uint8,
    "F8_E4M3": mx.uint8,
}


@dataclass(frozen=True)
class Cut:
    """Names a part of an [outputs, inputs] or [experts, outputs, inputs] weight. None keeps an axis whole."""

    experts: range | None = None
    outputs: range | None = None
    inputs: range | None = None

    def ranges(self, shape: Sequence[int]) -> list[range]:
        parts = (self.experts, self.outputs, self.inputs)[-len(shape) :]
        return [part or range(size) for part, size in zip(parts, shape, strict=True)]

    def packed(self, bits: int, group_size: int) -> tuple["Cut", "Cut"]:
        """Return the same part of a quantised weight's words, and of its scales."""
        if (inputs := self.inputs) is None:
            return self, self
        if len(inputs) % group_size:
            raise UserError(
                f"A rank's {len(inputs)} inputs of a matrix are not whole groups of {group_size} quantised "
                "weights. Use fewer ranks, or --enable-expert-parallel if the model has experts."
            )
        words = range(inputs.start * bits // 32, inputs.stop * bits // 32)
        groups = range(inputs.start // group_size, inputs.stop // group_size)
        return Cut(self.experts, self.outputs, words), Cut(self.experts, self.outputs, groups)


WHOLE = Cut()


def with_inputs(matrix: Matrix, inputs: range) -> Matrix:
    if len(inputs) == matrix.inputs:
        return matrix

    def part(array: mx.array, cut: Cut) -> mx.array:
        columns = cut.ranges(array.shape)[-1]
        return mx.contiguous(array[..., columns.start : columns.stop])

    cut = Cut(inputs=inputs)
    if not matrix.bits:
        return replace(matrix, weight=part(matrix.weight, cut))
    of_words, of_groups = cut.packed(matrix.bits, matrix.group_size)
    scales, biases = (
        None if each is None else part(each, of_groups) for each in (matrix.scales, matrix.biases)
    )
    return replace(matrix, weight=part(matrix.weight, of_words), scales=scales, biases=biases)


def read_cut(entry: TensorEntry, cut: Cut) -> mx.array:
    """Other rows are not read at all. Other columns pass through one small band. Raises OSError."""
    if entry.dtype not in _TYPES:
        raise ValueError(f"A tensor is of type {entry.dtype}.")
    dtype, ranges = _TYPES[entry.dtype], cut.ranges(entry.shape)
    *_, experts, rows, columns = range(1), *ranges
    row_bytes = entry.shape[-1] * dtype.size
    kept = slice(columns.start * dtype.size, columns.stop * dtype.size)
    result = mx.zeros((len(experts), len(rows), len(columns) * dtype.size), mx.uint8)
    mx.eval(result)
    band = np.empty((min(math.ceil(_BAND_BYTES / row_bytes), len(rows)), row_bytes), np.uint8)
    with entry.path.open("rb") as file:
        for expert, target in zip(experts, np.asarray(result), strict=True):
            file.seek(entry.offset_bytes + (expert * entry.shape[-2] + rows.start) * row_bytes)
            for first in range(0, len(rows), len(band)):
                piece = band[: len(rows) - first]
                if file.readinto(piece.data) != piece.nbytes:
                    raise ValueError("It ends inside a tensor.")
                target[first : first + len(piece)] = piece[:, kept]
    return result.view(dtype).reshape([len(each) for each in ranges])
