"""Runs attention without a causal mask on the kernel for pages, over pages that last for one pass."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES
from mlxserve.core.units import ceil_div
from mlxserve.ops.base import FullAttention
from mlxserve.ops.cpu.weights import Floats, float_type

_PAGE_TOKENS = _HEAD_SIZE_UNIT = 16


class CpuFullAttention:
    """Holds the tables and the pages of one batch. Each layer writes over the pages of the one before."""

    def __init__(
        self, kernel: Callable[..., int], spec: FullAttention, lengths: Sequence[int], angles: Floats | None
    ) -> None:
        self._kernel, self._spec = kernel, spec
        self._padded_size = size = ceil_div(spec.head_size, _HEAD_SIZE_UNIT) * _HEAD_SIZE_UNIT
        ends = np.cumsum([0, *(ceil_div(length, _PAGE_TOKENS) for length in lengths)])
        spans = np.array(
            [(0, count, first, 1) for count, first in zip(lengths, ends, strict=False)], np.int32
        )
        turns = np.zeros((sum(lengths), size // 2), np.float32)
        if angles is not None:
            turns[:, : angles.shape[1]] = angles
        rotations = np.concatenate([np.cos(turns), np.sin(turns)], axis=1)
        cache = np.empty((ends[-1], spec.heads * _PAGE_TOKENS * 2 * size * FLOAT32_BYTES), np.uint8)
        shape = (spec.heads, spec.heads, size, _PAGE_TOKENS, float_type(mx.float32), False, 0, 0, True)
        pages, no_norms = np.arange(ends[-1], dtype=np.int32), (None, None, False, 0.0)
        self._arguments = (*shape, spec.scale, spans, pages, rotations, cache, *no_norms, None)

    def __call__(self, qkv: Floats) -> Floats:
        spec, rows = self._spec, len(qkv)
        half, padding = spec.head_size // 2, (self._padded_size - spec.head_size) // 2
        if padding:  # each half of a head gets it, so that RoPE still finds its pairs
            qkv = np.pad(qkv.reshape(rows, -1, half), ((0, 0), (0, 0), (0, padding))).reshape(rows, -1)
        out = np.empty((rows, spec.heads * self._padded_size), np.float32)
        self._kernel(*self._arguments, np.ascontiguousarray(qkv), out)
        return out.reshape(rows, -1, half + padding)[..., :half].reshape(rows, -1) if padding else out
