"""Moves the contents of the paged runner's pages, for the disk cache and for snapshots of states."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

from mlxserve.ops.base import Tensor
from mlxserve.runtime.paged.pools import KvPool, StatePool


class PagedStore:
    """Reads and writes whole pages between steps.

    The first pool is the served model's. A draft model's pages are not kept: it prefills a prompt again.
    """

    def __init__(
        self, pools: Sequence[KvPool], states: StatePool, unfinished_page: Callable[[int], int | None]
    ) -> None:
        """`unfinished_page` gives the page that a sequence has partly filled, if there is one."""
        self._pools = pools
        self._states = states
        self._unfinished_page = unfinished_page

    def reserve(self, pages: int) -> None:
        for pool in self._pools:
            pool.reserve(pages)

    def read(self, pages: Sequence[int]) -> list[bytes]:
        return self._pools[0].read(pages)

    def write(self, contents: Mapping[int, bytes]) -> None:
        self._pools[0].write(contents)

    def save(self, sequence_id: int, pages: Sequence[int]) -> None:
        """Take a snapshot. The first page is a copy of the unfinished one, and the states fill the others."""
        pool, (first, *others) = self._pools[0], pages
        if (page := self._unfinished_page(sequence_id)) is not None:
            pool.write_layers([first], pool.read_layers([page]))
        else:  # what it held before may be another client's
            pool.write({first: bytes(pool.page_bytes)})
        states = self._states.read(sequence_id)
        pool.write_layers(others, _recut(pool.xp, states, [len(others) * size for size in pool.shares_bytes]))

    def restore(self, sequence_id: int, pages: Sequence[int]) -> None:
        """Undo `save`, for a sequence that has just joined and has been given its pages."""
        pool, (first, *others) = self._pools[0], pages
        layers = [layer.reshape(-1) for layer in pool.read_layers(others)]
        self._states.write(sequence_id, _recut(pool.xp, layers, self._states.sizes_bytes))
        if (page := self._unfinished_page(sequence_id)) is not None:
            pool.write_layers([page], pool.read_layers([first]))

    def vacate(self, sequence_id: int) -> None:
        """Do nothing, since its pages are in the pool already."""


class PagedWindowStore:
    """Reads, writes and resizes the pool of the layers that have a sliding window."""

    def __init__(self, pool: KvPool, renumber: Callable[[Mapping[int, int]], None]) -> None:
        """`renumber` is told which pages have moved."""
        self.pool, self._renumber = pool, renumber

    def reserve(self, pages: int) -> None:
        self.pool.reserve(pages)

    def read(self, pages: Sequence[int]) -> list[bytes]:
        return self.pool.read(pages)

    def write(self, contents: Mapping[int, bytes]) -> None:
        self.pool.write(contents)

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        self.pool.shrink(pages, moves)
        self._renumber(moves)


def _recut(xp: ModuleType, pieces: Sequence[Tensor], sizes: Sequence[int]) -> Iterator[Tensor]:
    """Yield the same bytes in pieces of other sizes, and zeros once they run out."""
    left = deque(pieces)
    for size in sizes:
        parts = []
        while size:
            piece = left.popleft() if left else xp.zeros(size, xp.uint8)
            if piece.size > size:
                left.appendleft(piece[size:])
            parts.append(piece[:size])
            size -= parts[-1].size
        yield xp.concatenate(parts) if len(parts) > 1 else parts[0]
