"""Reads and writes the disk cache's files on other threads. No call waits for the disk, and none raises.

A fault costs only prefill: what cannot be read is computed again, and what cannot be written is dropped.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from mlxserve.core.kv_cache.disk.files import PageFiles, file_bytes
from mlxserve.core.kv_cache.disk.space import Space
from mlxserve.core.memory.ledger import OUT_OF_DESCRIPTORS

_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)

_READERS = 2
# A disk that is full, read-only or stalled is left alone for the second of these.
_LAG_SECONDS, _REST_SECONDS = 10, 30
_PAUSE_SECONDS = 1
# These keep the bookkeeping to a few MiB, however small the pages and however slow the disk.
_MOST_UNREADABLE = _MOST_JOBS = 4096
_MOST_TOUCHED_KEYS = 16384

Missing = dict[bytes, tuple[int, int]]
"""Keys that have no file, each with its number of pages and when it was wanted."""


class DaemonExecutor(Executor):
    """Runs jobs on daemon threads, so that a stalled disk cannot hold up the exit. One thread keeps order."""

    def __init__(self, threads: int) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = threads
        for _ in range(threads):
            threading.Thread(target=self._work, name="disk", daemon=True).start()

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future: Future[_Result] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        self._jobs.put(job)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or it would hold its pages until the next one


@dataclass(frozen=True, slots=True)
class _DiskTask:
    """Records one piece of work that the writing thread has been given."""

    future: Future[Missing]
    began_at: float
    written_key: bytes | None = None
    touched_keys: int = 0


class Disk:
    """Queues one engine's reads and writes, and pauses after a disk error.

    `buffer_pages` is how many pages may be on their way in each direction.
    """

    def __init__(
        self,
        files: PageFiles,
        space: Space,
        page_bytes: int,
        buffer_pages: int,
        threads: Callable[[int], Executor] = DaemonExecutor,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._files = files
        self._space = space
        self._page_bytes = page_bytes
        self.buffer_pages = buffer_pages
        self.clock = clock
        self._writer, self._readers = threads(1), threads(_READERS)
        self._jobs: deque[_DiskTask] = deque()
        self._unwritten: dict[bytes, list[bytes]] = {}
        self._unreadable: set[bytes] = set()
        """These are not asked for again, in case they cannot be removed."""
        self._reads_from = self._writes_from = 0.0
        self._has_warned = False
        self.unwritten_pages = self.written_bytes = self._touched_keys = 0
        # The first scan of a large folder takes seconds, which the first pages should not wait for.
        self.touch({}, 1)

    @property
    def is_writing(self) -> bool:
        return bool(self._jobs)

    @property
    def is_lagging(self) -> bool:
        return bool(self._jobs) and self.clock() - self._jobs[0].began_at > _LAG_SECONDS

    @property
    def takes_writes(self) -> bool:
        return self.clock() >= self._writes_from and len(self._jobs) < _MOST_JOBS

    @property
    def longest_pages(self) -> int:
        """The most pages kept of one prompt. More would push out its start, and be written at every turn."""
        return self._space.bound_bytes * 3 // 4 // file_bytes(1, self._page_bytes)

    def has(self, key: bytes) -> bool:
        if key in self._unwritten:
            return True
        return key not in self._unreadable and self.clock() >= self._reads_from and self._files.has(key)

    def is_unwritten(self, key: bytes) -> bool:
        return key in self._unwritten

    def read(self, key: bytes, count: int) -> Future[list[bytes] | None]:
        if (pages := self._unwritten.get(key)) is None:
            return self._readers.submit(self._files.read, key, count, self._page_bytes)
        ready: Future[list[bytes] | None] = Future()
        ready.set_result(pages)
        return ready

    def note_unreadable(self, key: bytes) -> None:
        if len(self._unreadable) >= _MOST_UNREADABLE:
            self._unreadable.clear()
        self._unreadable.add(key)

    def pause_reads(self) -> None:
        """Treats every file as missing for a moment, as when no file descriptor is left."""
        self._reads_from = max(self._reads_from, self.clock() + _PAUSE_SECONDS)

    def note_stalled(self) -> None:
        logger.warning(
            "The disk cache in %s does not answer, so prompts are read afresh.", self._files.folder
        )
        self._reads_from = self._writes_from = self.clock() + _REST_SECONDS

    def write(self, key: bytes, pages: list[bytes], wanted_ns: int) -> None:
        if key not in self._unwritten:
            self._unwritten[key] = pages
            self.unwritten_pages += len(pages)
            self._jobs.append(
                _DiskTask(self._writer.submit(self._write, key, pages, wanted_ns), self.clock(), key)
            )

    def touch(self, wanted_ns: dict[bytes, int], pages_each: int) -> None:
        """Renews these files' dates. `settle` later returns the keys that have no file, if they would fit."""

        def touch_all() -> Missing:
            # While the bound is too low for any write, only this finds out that it has risen.
            self._space.make_room(file_bytes(1, self._page_bytes))
            kept = islice(wanted_ns.items(), self.longest_pages)
            return {key: (pages_each, ns) for key, ns in kept if not self._files.touch(key, ns)}

        if self.takes_writes and self._touched_keys < _MOST_TOUCHED_KEYS:
            self._touched_keys += len(wanted_ns)
            self._jobs.append(_DiskTask(self._writer.submit(touch_all), self.clock(), None, len(wanted_ns)))

    def remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.note_unreadable(key)
            self.unwritten_pages -= len(self._unwritten.pop(key, ()))

        def remove_all() -> Missing:
            self._files.remove(keys)
            return {}

        self._jobs.append(_DiskTask(self._writer.submit(remove_all), self.clock()))

    def settle(self) -> Missing:
        """Takes in the finished jobs, and returns the keys found missing. Logging belongs on this thread."""
        missing: Missing = {}
        while self._jobs and self._jobs[0].future.done():
            job = self._jobs.popleft()
            self._touched_keys -= job.touched_keys
            pages = self._unwritten.pop(job.written_key or b"", [])
            self.unwritten_pages -= len(pages)
            if job.future.cancelled():
                continue
            if error := job.future.exception():
                self._note_unwritable(error)
                continue
            missing |= job.future.result()
            if job.written_key and pages:
                self._unreadable.discard(job.written_key)
                self.written_bytes += sum(map(len, pages))
                self._has_warned = False
        return missing

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()

    def _write(self, key: bytes, pages: list[bytes], wanted_ns: int) -> Missing:
        size_bytes = file_bytes(len(pages), sum(map(len, pages)))
        self._space.make_room(size_bytes)
        self._files.write(key, pages, wanted_ns)
        self._space.note_written(size_bytes)
        return {}

    def _note_unwritable(self, error: BaseException) -> None:
        if isinstance(error, FileNotFoundError):  # the cache was cleared meanwhile
            return
        lacks_descriptors = getattr(error, "errno", None) in OUT_OF_DESCRIPTORS
        self._writes_from = self.clock() + (_PAUSE_SECONDS if lacks_descriptors else _REST_SECONDS)
        for job in self._jobs:
            if job.written_key:  # it would fail too, perhaps after a scan of its own
                job.future.cancel()
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Cannot write to the disk cache in %s (%s), so prompts may be read again. %s",
                self._files.folder,
                getattr(error, "strerror", None) or error,
                "Raise `ulimit -n`."
                if lacks_descriptors
                else "Free some space, set MLXSERVE_HOME to another folder, or use --swap-space 0.",
            )
