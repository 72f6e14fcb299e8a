"""Runs attention without a causal mask on the kernel for pages, over pages that last for one pass."""

from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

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
        self._spans = np.array(
            [(0, count, first, 1) for count, first in zip(lengths, ends, strict=False)], np.int32
        )
        turns = np.zeros((sum(lengths), size // 2), np.float32)
        if angles is not None:
            turns[:, : angles.shape[1]] = angles
        self._rotations = np.concatenate([np.cos(turns), np.sin(turns)], axis=1)
        self._cache = np.empty((ends[-1], spec.heads * _PAGE_TOKENS * 2 * size * FLOAT32_BYTES), np.uint8)

    def __call__(self, qkv: Floats) -> Floats:
        return self._attend(self._padded(qkv), self._spans, self._rotations)

    def in_blocks(self, qkv: Floats, blocks: Sequence[slice]) -> Iterator[Floats]:
        """Stores the keys and values once. Each block then stands as the last rows, which see them all."""
        qkv = self._padded(qkv)
        queries = qkv[:, : self._spec.heads * self._padded_size].copy()
        self._run(qkv, self._spans, self._rotations, None)
        del qkv
        for rows in blocks:
            span = np.array([(len(queries) - len(queries[rows]), len(queries[rows]), 0, 1)], np.int32)
            yield self._attend(queries[rows], span, self._rotations[rows])

    def _padded(self, qkv: Floats) -> Floats:
        """Each half of a head is padded, so that RoPE still finds its pairs."""
        half, padding = self._spec.head_size // 2, (self._padded_size - self._spec.head_size) // 2
        if padding:
            qkv = np.pad(qkv.reshape(len(qkv), -1, half), ((0, 0), (0, 0), (0, padding))).reshape(
                len(qkv), -1
            )
        return np.ascontiguousarray(qkv)

    def _attend(self, rows: Floats, spans: NDArray[np.int32], rotations: Floats) -> Floats:
        out = np.empty((len(rows), 2 * self._spec.heads, self._padded_size // 2), np.float32)
        self._run(rows, spans, rotations, out.reshape(len(rows), -1))
        return out[..., : self._spec.head_size // 2].reshape(len(rows), -1)

    def _run(self, rows: Floats, spans: NDArray[np.int32], rotations: Floats, out: Floats | None) -> None:
        heads, size = self._spec.heads, self._padded_size
        has_kv = rows.shape[1] > heads * size
        shape = (heads, heads, size, _PAGE_TOKENS, float_type(mx.float32), False, 0, 0, has_kv)
        pages, no_norms = np.arange(len(self._cache), dtype=np.int32), (None, None, False, 0.0)
        self._kernel(
            *shape, self._spec.scale, spans, pages, rotations, self._cache, *no_norms, None, rows, out
        )
