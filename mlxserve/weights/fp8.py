"""Block-scaled FP8, as Qwen publishes it."""

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.weight_sizes import group_size_for
from mlxserve.core.units import ceil_div
from mlxserve.ops.base import Matrix, Ops
from mlxserve.weights.matrices import concatenate

# Decoded floats are four times the size of their codes, so a large matrix is converted in bands.
_BAND_ELEMENTS = 2**22


def scales_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def to_affine(
    codes: mx.array,
    scales: mx.array,
    block: tuple[int, int],
    bits: int,
    ops: Ops,
    origin: tuple[int, int] = (0, 0),
) -> Matrix:
    """Affine rather than MLX's own FP8 mode, whose power-of-two scales would add far more error.

    `codes` may be a part of the matrix that `scales` covers, from the row and column `origin` on.
    """
    outputs, inputs = codes.shape
    band_rows = max(_BAND_ELEMENTS // inputs, 1)
    row_blocks, column_blocks = (
        mx.array((origin[0] + np.arange(outputs)) // block[0]),
        mx.array((origin[1] + np.arange(inputs)) // block[1]),
    )
    scales = scales.astype(mx.float32)[:, column_blocks]
    group_size = group_size_for(inputs)
    bands = []
    for first_row in range(0, outputs, band_rows):
        rows = slice(first_row, first_row + band_rows)
        band = mx.from_fp8(codes[rows], mx.float32) * scales[row_blocks[rows]]
        # Quantising in the type that the scales will have lets the codes allow for their rounding.
        matrix = Matrix(band.astype(ops.kv_dtype))
        bands.append(ops.quantize(matrix, bits, group_size) if group_size else matrix)
    return concatenate(bands)
