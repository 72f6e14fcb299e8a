"""The contents of the paged runner's pages."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mlxserve.runtime.kv_pool import KvPool
from mlxserve.runtime.state_pool import StatePool


class PagedStore:
    """The first pool is the served model's. A draft model's pages are not kept: it reads a prompt again."""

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
        pool = self._pools[0]
        rows = np.zeros((len(pages), pool.page_bytes), np.uint8)
        if (page := self._unfinished_page(sequence_id)) is not None:
            rows[:1] = pool.read_rows([page])
        self._states.read(sequence_id, rows[1:].ravel())
        pool.write_rows(pages, rows)

    def restore(self, sequence_id: int, pages: Sequence[int]) -> None:
        """The inverse of `save`, for a sequence that has just joined and has been given its pages."""
        pool = self._pools[0]
        rows = pool.read_rows(pages)
        if (page := self._unfinished_page(sequence_id)) is not None:
            pool.write_rows([page], rows[:1])
        self._states.write(sequence_id, rows[1:].ravel())

    def vacate(self, sequence_id: int) -> None:
        """Its pages are in the pool already."""
