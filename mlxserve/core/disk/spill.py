"""Copies pages from the pool to the disk soon after they fill, and at the latest when they are evicted."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from mlxserve.core.disk.disk import Disk
from mlxserve.core.pages import PagePool, part_keys
from mlxserve.core.request import Request
from mlxserve.core.step import PageStore

# Copying waits for the device, so while it works, pages are gathered for this long.
_GATHER_SECONDS = 1.0
# Each page counts as wanted this much earlier than the one before it, so that a prompt goes from its end.
_DEPTH_NS = 1000


def is_worth_writing(request: Request) -> bool:
    """Texts are embedded once and by the thousand, which would wear the SSD and push out conversations."""
    return not request.embeds


@dataclass(frozen=True, slots=True)
class _Due:
    pages: int
    wanted_ns: int
    noted_at: float


class Spill:
    def __init__(self, disk: Disk, pool: PagePool, store: PageStore) -> None:
        self._disk = disk
        self._pool = pool
        self._store = store
        self._due: OrderedDict[bytes, _Due] = OrderedDict()
        pool.on_evict = self._rescue

    @property
    def is_busy(self) -> bool:
        return bool(self._due) or self._disk.is_writing

    def note(self, key: bytes, depth_pages: int, pages: int = 1) -> None:
        """A page, or a snapshot of several, is in the pool once the step being scheduled is launched."""
        if depth_pages + pages <= self._disk.longest_pages and self._disk.takes_writes:
            self._due.setdefault(
                key, _Due(pages, time.time_ns() - depth_pages * _DEPTH_NS, self._disk.clock())
            )

    def note_wanted(self, keys: Sequence[bytes], pages_each: int = 1) -> None:
        """A sequence's pages in order, or a snapshot. Those that the disk has lost are written again."""
        now_ns = time.time_ns()
        self._disk.touch({key: now_ns - index * _DEPTH_NS for index, key in enumerate(keys)}, pages_each)

    def discard(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._due.pop(key, None)
        self._disk.remove(keys)

    def work(self, is_idle: bool) -> None:
        """Call this between steps."""
        for key, (pages, wanted_ns) in self._disk.settle().items():
            self._due.setdefault(key, _Due(pages, wanted_ns, self._disk.clock()))
        if not self._due:
            return
        waited_seconds = self._disk.clock() - next(iter(self._due.values())).noted_at
        if is_idle or waited_seconds >= _GATHER_SECONDS or len(self._due) >= self._disk.buffer_pages:
            self._copy(self._take_due(self._disk.buffer_pages - self._disk.unwritten_pages))

    def _take_due(self, room_pages: int) -> dict[bytes, _Due]:
        taken: dict[bytes, _Due] = {}
        while self._due and room_pages > 0:
            key, due = self._due.popitem(last=False)
            if self._disk.takes_writes and not self._disk.has(key):
                taken[key] = due
                room_pages -= due.pages
        return taken

    def _rescue(self, key: bytes) -> None:
        """Evictions may overfill the buffer. Beyond that they are lost, rather than hold up a step."""
        due = self._due.pop(key, None)
        has_room = self._disk.unwritten_pages < 2 * self._disk.buffer_pages
        if due and has_room and self._disk.takes_writes and not self._disk.has(key):
            self._copy({key: due})

    def _copy(self, entries: dict[bytes, _Due]) -> None:
        found = {key: self._pool.find_all(part_keys(key, due.pages)) for key, due in entries.items()}
        pages = [page for each in found.values() for page in each]
        contents = iter(self._store.read(pages) if pages else ())
        for key, each in found.items():
            if each:
                self._disk.write(key, [next(contents) for _ in each], entries[key].wanted_ns)
