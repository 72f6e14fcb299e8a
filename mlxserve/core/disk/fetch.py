"""Brings pages back from the disk while their sequences wait and others run."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from mlxserve.core.disk.disk import Disk
from mlxserve.core.pages import PagePool, part_keys
from mlxserve.core.step import PageStore

_STALL_SECONDS = 10


@dataclass
class _Fetch:
    held: list[int]
    """As many as its sequence will need, so that the reading is not in vain."""
    targets: dict[bytes, list[int]]
    """Where each file that has not arrived goes."""
    unasked: deque[bytes]
    asked: deque[tuple[bytes, Future[list[bytes] | None]]] = field(default_factory=deque)


class Fetcher:
    """What arrives becomes findable in the pool, where its sequence then finds it like any other prefix."""

    def __init__(self, disk: Disk, pool: PagePool, store: PageStore) -> None:
        self._disk = disk
        self._pool = pool
        self._store = store
        self._fetches: dict[int, _Fetch] = {}
        """By sequence id."""
        self._heard_at = 0.0
        self.read_bytes = 0

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._fetches

    @property
    def is_busy(self) -> bool:
        return any(fetch.targets for fetch in self._fetches.values())

    def is_reading_for(self, sequence_id: int) -> bool:
        return sequence_id in self._fetches and bool(self._fetches[sequence_id].targets)

    def is_reading(self, key: bytes) -> bool:
        return any(key in fetch.targets for fetch in self._fetches.values())

    def begin(self, sequence_id: int, held: list[int], targets: dict[bytes, list[int]]) -> None:
        if not self.is_busy:
            self._heard_at = self._disk.clock()
        self._fetches[sequence_id] = _Fetch(held, targets, deque(targets))
        self._ask()

    def end(self, sequence_id: int) -> None:
        if fetch := self._fetches.pop(sequence_id, None):
            for _, future in fetch.asked:
                future.cancel()
            self._pool.release(fetch.held)

    def end_all(self) -> bool:
        """For when pages are short. Returns whether there were any to end."""
        had_any = bool(self._fetches)
        for sequence_id in list(self._fetches):
            self.end(sequence_id)
        return had_any

    def work(self) -> bool:
        """Call this between steps. Returns whether anything has arrived."""
        if not self.is_busy:
            return False
        arrived: dict[bytes, dict[int, bytes]] = {}
        for fetch in self._fetches.values():
            while fetch.asked and fetch.asked[0][1].done():
                key, future = fetch.asked.popleft()
                pages, self._heard_at = fetch.targets.pop(key), self._disk.clock()
                if future.exception():
                    self._disk.pause_reads()
                elif (contents := future.result()) is None:
                    # The rest is still read: damage that is not found now would not be written over.
                    self._disk.note_unreadable(key)
                else:
                    arrived[key] = dict(zip(pages, contents, strict=True))
        if arrived:
            self._install(arrived)
        elif self._disk.clock() - self._heard_at > _STALL_SECONDS:
            self._disk.note_stalled()
            self.end_all()
        has_arrived = bool(arrived)
        arrived.clear()  # before more is read
        self._ask()
        return has_arrived

    def _install(self, arrived: dict[bytes, dict[int, bytes]]) -> None:
        contents = {page: content for each in arrived.values() for page, content in each.items()}
        self._store.reserve(self._pool.allocated_pages)
        self._store.write(contents)
        self.read_bytes += sum(map(len, contents.values()))
        for key, pages in arrived.items():
            self._pool.publish_together(list(pages), part_keys(key, len(pages)))

    def _ask(self) -> None:
        room_pages = self._disk.buffer_pages
        room_pages -= sum(len(each.targets[key]) for each in self._fetches.values() for key, _ in each.asked)
        # The shortest first, or a short prompt would wait for the whole of a long one.
        for fetch in sorted(self._fetches.values(), key=lambda each: len(each.unasked)):
            while fetch.unasked and room_pages > 0:
                key = fetch.unasked.popleft()
                fetch.asked.append((key, self._disk.read(key, len(fetch.targets[key]))))
                room_pages -= len(fetch.targets[key])
