"""Runs attention without a causal mask on MLX, for sequences that follow each other without padding."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.base import FullAttention

# Short sequences share a call, and a mask keeps them apart. Up to this length the wasted scores cost less
# than the calls would.
_SHARED_TOKENS = 256


class MlxFullAttention:
    """Holds the masks and the rotations of one batch, for all its layers."""

    def __init__(
        self, spec: FullAttention, lengths: Sequence[int], angles: NDArray[np.float32] | None
    ) -> None:
        self._spec = spec
        self._calls = list(_calls(lengths))
        self._rotation = None
        if angles is not None:
            cosines, sines = np.cos(angles), np.sin(angles)
            self._rotation = mx.array(np.tile(cosines, 2)), mx.array(np.concatenate([-sines, sines], axis=1))

    def __call__(self, qkv: mx.array) -> mx.array:
        heads = self._heads(qkv)
        return mx.concatenate([self._attend(heads, rows, rows, mask) for rows, mask in self._calls])

    def in_blocks(self, qkv: mx.array, blocks: Sequence[slice]) -> Iterator[mx.array]:
        heads = self._heads(qkv)
        del qkv
        for rows in blocks:
            yield self._attend(heads, rows, slice(None), None)

    def _heads(self, qkv: mx.array) -> mx.array:
        """Return [3, heads, rows, head_size], with the queries and the keys rotated."""
        spec = self._spec
        heads = qkv.reshape(len(qkv), 3, spec.heads, spec.head_size).transpose(1, 2, 0, 3)
        if self._rotation is None:
            return heads
        (cosines, sines), turned = self._rotation, heads[:2]
        turned = turned * cosines + mx.roll(turned, spec.head_size // 2, axis=-1) * sines
        return mx.concatenate([turned.astype(qkv.dtype), heads[2:]])

    def _attend(self, heads: mx.array, rows: slice, seen: slice, mask: mx.array | None) -> mx.array:
        q, k, v = heads[:1, :, rows], heads[1:2, :, seen], heads[2:, :, seen]
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=self._spec.scale, mask=mask)
        return out[0].swapaxes(0, 1).flatten(1)


def _calls(lengths: Sequence[int]) -> Iterator[tuple[slice, mx.array | None]]:
    """Yield the rows of each call, with a mask if they belong to several sequences."""
    groups: list[list[int]] = []
    for length in lengths:
        if groups and sum(groups[-1]) + length <= _SHARED_TOKENS:
            groups[-1].append(length)
        else:
            groups.append([length])
    first = 0
    for group in groups:
        owners = np.repeat(np.arange(len(group)), group)
        mask = mx.array(owners[:, None] == owners) if len(group) > 1 else None
        yield slice(first, first := first + len(owners)), mask
