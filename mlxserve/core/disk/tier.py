"""Both directions between a pool and its disk."""

import time

from mlxserve.core.disk.disk import Disk
from mlxserve.core.disk.fetch import Fetcher
from mlxserve.core.disk.spill import Spill
from mlxserve.core.pages import PagePool
from mlxserve.core.step import PageStore

POLL_SECONDS = 0.002
_LAST_WRITES_SECONDS = 1.5


class DiskTier:
    def __init__(self, disk: Disk, pool: PagePool, store: PageStore) -> None:
        self.disk = disk
        self.spill = Spill(disk, pool, store)
        self.fetcher = Fetcher(disk, pool, store)

    @property
    def is_awaited(self) -> bool:
        """Whether `work` should be called again soon. Behind a stalled disk, polling would never end."""
        return self.fetcher.is_busy or (self.spill.is_busy and not self.disk.is_lagging)

    def work(self, is_idle: bool) -> bool:
        """Call this between steps. Returns whether pages have arrived."""
        self.spill.work(is_idle)
        return self.fetcher.work()

    def close(self) -> None:
        deadline = time.monotonic() + _LAST_WRITES_SECONDS
        while self.spill.is_busy and time.monotonic() < deadline:
            self.spill.work(is_idle=True)
            time.sleep(POLL_SECONDS)
        self.disk.close()
