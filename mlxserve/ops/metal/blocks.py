"""Launches the kernels that read GGUF's blocks."""

import functools

import mlx.core as mx

from mlxserve.checkpoint.gguf.loaded_formats import block_size
from mlxserve.core.units import ceil_div
from mlxserve.ops import gguf_blocks
from mlxserve.ops.base import Matrix
from mlxserve.ops.metal.fused import LANES
from mlxserve.ops.metal.source import Program, Programs, replayed

# Each kernel of the product is compiled for one of these, so that few are needed.
_PRODUCT_ROWS = (1, 2, 4, 8, 16)
# These restate constants of the kernels.
_PART, _PRODUCT_THREADS = 16, 2 * LANES
_TILE_ROWS, _TILE_OUTPUTS, _TILE_THREADS = 32, 64, 4 * LANES


def rows(programs: Programs, matrix: Matrix, tokens: mx.array, dtype: mx.Dtype) -> mx.array:
    parts = matrix.inputs // _PART
    return programs["block_rows"](
        inputs=[matrix.weight, _codebook(matrix.mode), tokens],
        template=[("T", dtype), *_template(matrix.mode)],
        grid=(parts, len(tokens), 1),
        threadgroup=(min(parts, _PRODUCT_THREADS), 1, 1),
        output_shapes=[(len(tokens), matrix.inputs)],
        output_dtypes=[dtype],
    )[0]


def multiply(programs: Programs, x: mx.array, matrix: Matrix) -> mx.array:
    table = _codebook(matrix.mode)  # it also stands in for the indices, which are not read
    return _launch(programs, x, matrix, table, table, is_tiled=len(x) > _PRODUCT_ROWS[-1])


def multiply_gathered(
    programs: Programs, x: mx.array, matrix: Matrix, sources: mx.array, experts: mx.array, is_grouped: bool
) -> mx.array:
    """Return, for each pair, row `sources` of x times the matrix of `experts`."""
    return _launch(programs, x, matrix, sources, experts, is_tiled=is_grouped)


def _launch(
    programs: Programs, x: mx.array, matrix: Matrix, sources: mx.array, experts: mx.array, is_tiled: bool
) -> mx.array:
    program = programs["block_tiles" if is_tiled else "block_product"]
    launch = _product(program, matrix.mode, is_tiled, (len(x), len(experts)))
    return launch(x, matrix.weight, _codebook(matrix.mode), sources, experts)


@replayed
def _product(
    program: Program, kind: str, is_tiled: bool, _rows: tuple[int, int], *arrays: mx.array
) -> mx.array:
    x, weight, *_, experts = arrays
    is_gathered, outputs = weight.ndim == 3, weight.shape[-2]
    count = len(experts if is_gathered else x)
    template = [("T", x.dtype), *_template(kind), ("IS_GATHERED", is_gathered)]
    if is_tiled:
        threads, groups = _TILE_THREADS, (ceil_div(outputs, _TILE_OUTPUTS), ceil_div(count, _TILE_ROWS))
    else:
        held_rows = 1 if is_gathered else next(each for each in _PRODUCT_ROWS if each >= count)
        columns = 4 if held_rows <= 4 else 2  # the totals and the weights must fit the registers
        template += [("ROWS", held_rows), ("COLUMNS", columns)]
        threads = _PRODUCT_THREADS
        groups = (ceil_div(outputs, columns * threads // LANES), count if is_gathered else 1)
    return program(
        inputs=arrays,
        template=template,
        grid=(groups[0] * threads, groups[1], 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[(count, outputs)],
        output_dtypes=[x.dtype],
    )[0]


def _template(kind: str) -> list[tuple[str, int | mx.Dtype]]:
    inputs, size_bytes = block_size(kind)
    unit = mx.uint16 if size_bytes % 4 else mx.uint32
    sizes = [("BLOCK_INPUTS", inputs), ("BLOCK_UNITS", size_bytes // unit.size)]
    return [("Unit", unit), ("TYPE", gguf_blocks.type_id(kind)), *sizes]


@functools.cache
def _codebook(kind: str) -> mx.array:
    return mx.array(gguf_blocks.codebook(kind))
