"""Multiplies by GGUF's blocks without a kernel of ours, as the reference for those that have one.

The `gguf` package decodes a band of weights at a time, so each call waits for its inputs. On a GPU that would
be far too slow, and the loader converts the blocks instead.
"""

import mlx.core as mx
import numpy as np

from mlxserve.ops.base import Matrix
from mlxserve.ops.gguf_blocks import Bytes, decoded

_BAND_WEIGHTS = 2**19


def rows(matrix: Matrix, tokens: mx.array, dtype: mx.Dtype) -> mx.array:
    return mx.array(decoded(np.asarray(matrix.weight[tokens]), matrix.mode)).astype(dtype)


def multiply(x: mx.array, matrix: Matrix) -> mx.array:
    return _product(x, np.asarray(matrix.weight), matrix.mode)


def multiply_gathered(x: mx.array, matrix: Matrix, sources: mx.array, experts: mx.array) -> mx.array:
    """Return, for each pair, row `sources` of x times the matrix of `experts`."""
    mx.eval(experts)
    chosen, stack = np.asarray(experts), np.asarray(matrix.weight)
    products = [
        _product(x[sources[mx.array(np.flatnonzero(chosen == each))]], stack[each], matrix.mode)
        for each in np.unique(chosen)
    ]
    return mx.concatenate(products)[mx.array(np.argsort(np.argsort(chosen, kind="stable")))]


def _product(x: mx.array, blocks: Bytes, kind: str) -> mx.array:
    bands, band_rows = [], max(_BAND_WEIGHTS // x.shape[1], 1)
    for first in range(0, len(blocks), band_rows):
        bands.append((x @ mx.array(decoded(blocks[first : first + band_rows], kind)).T).astype(x.dtype))
        mx.eval(bands[-1])
    return mx.concatenate(bands, axis=1)
