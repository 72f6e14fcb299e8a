"""Checks the kernels that read GGUF's blocks, against the `gguf` package's decoders."""

import mlx.core as mx
import numpy as np

from mlxserve.ops import gguf_blocks
from mlxserve.ops.base import Matrix
from mlxserve.ops.metal import blocks
from mlxserve.ops.metal.checks.case import Case
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import Programs

# Sizes are only data to these kernels. These fill neither their last chunk nor their last tile.
_EXPERTS, _OUTPUTS, _INPUTS = 3, 67, 768


def check(kind: str, programs: Programs, shape: KernelShape) -> None:
    case = Case(shape, 37)
    stored = gguf_blocks.random_blocks(case.rng, kind, _EXPERTS, _OUTPUTS, _INPUTS)
    weights, x = gguf_blocks.decoded(stored, kind).astype(np.float64), case.random(case.rows, _INPUTS)
    first, stack = (Matrix.of_blocks(mx.array(each), kind) for each in (stored[0], stored))
    # MLX compiles a kernel anew for an input of fewer than 8 elements, as decoding has.
    tokens = case.rng.integers(0, _OUTPUTS, 7, np.int32)
    case.expect("its rows", blocks.rows(programs, first, mx.array(tokens), shape.dtype), weights[0, tokens])
    for count in (1, 3, 15, case.rows):
        got = blocks.multiply(programs, case.held(x[:count]), first)
        case.expect(f"its products of {count} rows", got, x[:count] @ weights[0].T)
    if shape.experts or shape.latent_size:
        for count in (7, case.rows):
            sources = case.rng.integers(0, case.rows, count, np.uint32)
            experts = np.sort(case.rng.integers(0, _EXPERTS, count, np.uint32))
            pairs = mx.array(sources), mx.array(experts)
            got = blocks.multiply_gathered(programs, case.held(x), stack, *pairs, count == case.rows)
            case.expect("its experts' products", got, np.einsum("pi,poi->po", x[sources], weights[experts]))
