"""Moves pages between a pool and its disk: out soon after they fill, and back while their sequences wait."""

import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from mlxserve.core.kv_cache.disk.disk import Disk
from mlxserve.core.kv_cache.page_pool import PagePool, part_keys
from mlxserve.core.request import Request
from mlxserve.core.step import PageContents

_STALL_SECONDS = 10

# Copying waits for the device, so while it works, pages are gathered for this long.
_GATHER_SECONDS = 1.0
# Each page counts as wanted this much earlier than the one before it, so that a prompt goes from its end.
_DEPTH_NS = 1000

POLL_SECONDS = 0.002
_LAST_WRITES_SECONDS = 1.5


@dataclass
class _Fetch:
    """Tracks the files that one waiting sequence needs from the disk."""

    held: list[int]
    """All the pages that its sequence will need, so that the fetch is not in vain."""
    targets: dict[bytes, list[int]]
    """Where each file that has not arrived goes."""
    unasked: deque[bytes]
    asked: deque[tuple[bytes, Future[list[bytes] | None]]] = field(default_factory=deque)


class Fetcher:
    """Reads pages from the disk into the pool, where their sequence finds them like any cached prefix."""

    def __init__(self, disk: Disk, pool: PagePool, store: PageContents) -> None:
        self._disk = disk
        self._pool = pool
        self._store = store
        self._fetches: dict[int, _Fetch] = {}
        """The fetches under way, by sequence id."""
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
        """Ends every fetch, to free its pages. Returns whether there were any."""
        had_any = bool(self._fetches)
        for sequence_id in list(self._fetches):
            self.end(sequence_id)
        return had_any

    def work(self) -> bool:
        """Installs what has arrived and asks for more, between steps. Returns whether anything arrived."""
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


def is_worth_writing(request: Request) -> bool:
    """Excludes embeddings, which come once and by the thousand, wear the SSD and push out conversations."""
    return not request.embeds


@dataclass(frozen=True, slots=True)
class _Due:
    """Describes a page or snapshot that has yet to be written."""

    pages: int
    wanted_ns: int
    noted_at: float


class Spill:
    """Writes full pages from the pool to the disk, each once, about a second after it fills."""

    def __init__(self, disk: Disk, pool: PagePool, store: PageContents) -> None:
        self._disk = disk
        self._pool = pool
        self._store = store
        self._due: OrderedDict[bytes, _Due] = OrderedDict()
        pool.on_evict = self._write_before_eviction

    @property
    def is_busy(self) -> bool:
        return bool(self._due) or self._disk.is_writing

    def note(self, key: bytes, depth_pages: int, pages: int = 1) -> None:
        """Queues a page or a snapshot, which is in the pool once the step being scheduled is launched."""
        if depth_pages + pages <= self._disk.longest_pages and self._disk.takes_writes:
            self._due.setdefault(
                key, _Due(pages, time.time_ns() - depth_pages * _DEPTH_NS, self._disk.clock())
            )

    def note_wanted(self, keys: Sequence[bytes], pages_each: int = 1) -> None:
        """Renews a sequence's pages, or a snapshot, on the disk. Those that it has lost are written again."""
        now_ns = time.time_ns()
        self._disk.touch({key: now_ns - index * _DEPTH_NS for index, key in enumerate(keys)}, pages_each)

    def discard(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._due.pop(key, None)
        self._disk.remove(keys)

    def work(self, is_idle: bool) -> None:
        """Copies the pages that are due and hands them to the disk. Call this between steps."""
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

    def _write_before_eviction(self, key: bytes) -> None:
        """Writes a page that is due. Beyond twice the buffer it is lost, rather than hold up a step."""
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


class DiskTier:
    """Extends a pool's prefix cache to the disk, through a `Spill` and a `Fetcher`."""

    def __init__(self, disk: Disk, pool: PagePool, store: PageContents) -> None:
        self.disk = disk
        self.spill = Spill(disk, pool, store)
        self.fetcher = Fetcher(disk, pool, store)

    @property
    def is_awaited(self) -> bool:
        """Whether `work` should be called again soon. Behind a stalled disk, polling would never end."""
        return self.fetcher.is_busy or (self.spill.is_busy and not self.disk.is_lagging)

    def work(self, is_idle: bool) -> bool:
        """Moves pages both ways, between steps. Returns whether pages have arrived."""
        self.spill.work(is_idle)
        return self.fetcher.work()


def close_tiers(tiers: Sequence[DiskTier]) -> None:
    """Gives the disk a moment to take the last pages. The tiers share their threads, so they end together."""
    deadline = time.monotonic() + _LAST_WRITES_SECONDS
    while any(tier.spill.is_busy for tier in tiers) and time.monotonic() < deadline:
        for tier in tiers:
            tier.spill.work(is_idle=True)
        time.sleep(POLL_SECONDS)
    for tier in tiers:
        tier.disk.close()
