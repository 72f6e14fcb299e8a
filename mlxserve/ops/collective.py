"""Sums the tensors of any back end over the ranks, by MLX's distributed operations."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.core.ranks import GATHERED_BYTES
from mlxserve.ops.base import Tensor
from mlxserve.ops.cpu.replay import Placeholder


class Collective:
    """Sums and gathers over one group. Every rank must make the same calls in the same order."""

    def __init__(self, group: mx.distributed.Group, is_ring: bool) -> None:
        self._group = group
        self._most_gathered_bytes = GATHERED_BYTES if is_ring else 0
        self._partner = 1 - group.rank() if group.size() == 2 else None
        self.calls = 0
        """So far. A lazy one counts when it is built."""

    def add_sum(self, x: Tensor, part: Tensor, factor: float) -> Tensor:
        """x + factor * the sum of every rank's `part`."""
        if isinstance(part, Placeholder):
            summed = part.tape.empty(part.shape, np.float32)
            part.tape.record(self._sum_into, part, summed)
            return x + factor * summed
        total = self.sum(part)
        return x + (total if factor == 1 else factor * total)

    def sum(self, part: Tensor) -> Tensor:
        if isinstance(part, np.ndarray):
            total = np.empty_like(part)
            self._sum_into(part.data, total.data)
            return total
        if part.nbytes <= self._most_gathered_bytes:
            return self._gather(part[None]).sum(axis=0)
        return self._sum(part)

    def gather(self, part: NDArray[Any]) -> NDArray[Any]:
        """[ranks, ...], at once."""
        return _evaluated(self._gather(mx.array(part[None])))

    def _sum_into(self, source: memoryview, out: memoryview) -> int:
        part, total = np.asarray(source), np.asarray(out)
        if part.nbytes > self._most_gathered_bytes:
            total[:] = _evaluated(self._sum(mx.array(part)))
        elif self._partner is None:
            np.add.reduce(self.gather(part), out=total)
        else:
            np.add(part, self._swap(mx.array(part), self._partner), out=total)
        return 0

    def _swap(self, part: mx.array, partner: int) -> NDArray[Any]:
        """A gather between two, with fewer hand-overs among MLX's threads, which are most of its time.

        Both send first, so the part must fit the sockets' buffers.
        """
        self.calls += 1
        mx.async_eval(mx.distributed.send(part, partner, group=self._group))
        return _evaluated(mx.distributed.recv(part.shape, part.dtype, partner, group=self._group))

    def _gather(self, part: mx.array) -> mx.array:
        self.calls += 1
        return mx.distributed.all_gather(part, group=self._group)

    def _sum(self, part: mx.array) -> mx.array:
        self.calls += 1
        return mx.distributed.all_sum(part, group=self._group)


def _evaluated(array: mx.array) -> NDArray[Any]:
    # Left to NumPy, the error of a lost rank could not be raised, and would abort the process.
    mx.eval(array)
    return np.asarray(array)
