"""The contents of the paged runner's pages."""

from collections.abc import Mapping, Sequence

from mlxserve.runtime.kv_pool import KvPool


class PagedStore:
    """The first pool is the served model's. A draft model's pages are not kept: it reads a prompt again."""

    def __init__(self, pools: Sequence[KvPool]) -> None:
        self._pools = pools

    def reserve(self, pages: int) -> None:
        for pool in self._pools:
            pool.reserve(pages)

    def read(self, pages: Sequence[int]) -> list[bytes]:
        return self._pools[0].read(pages)

    def write(self, contents: Mapping[int, bytes]) -> None:
        self._pools[0].write(contents)

    def save(self, sequence_id: int, pages: Sequence[int]) -> None:
        raise ValueError("a model that has only pages takes no snapshots")

    def vacate(self, sequence_id: int) -> None:
        """Its pages are in the pool already."""
