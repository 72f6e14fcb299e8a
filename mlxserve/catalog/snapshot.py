"""Brings files of one commit into the cache. A file gets its name only once its checksum is right."""

import ctypes
import logging
import os
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import filelock

from mlxserve.catalog.cache import RepoCache
from mlxserve.catalog.local import file_bytes
from mlxserve.catalog.retries import CancelledError
from mlxserve.catalog.transfer import RemoteFile, fill, is_intact
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB, format_size
from mlxserve.core.wire import Progress
from mlxserve.system import macos_version

_CORE_FOUNDATION = "/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation"
_CF_NUMBER_SINT64_TYPE = 4

_THREADS = 4
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5

logger = logging.getLogger(__name__)

_EDITABLE_SUFFIXES = (".json", ".jinja")
_SPARE_DISK_BYTES = 64 * MIB
_SHOW_CHECK_FROM_BYTES = 256 * MIB
_LOCK_POLL_SECONDS = 0.25
# Longer than the other process needs to exhaust its retries, to wait out a rate limit, or to check a file.
_LOCK_TIMEOUT_SECONDS = 900
# While files are at different stages, the first of these that applies is shown.
_DOWNLOADING, _WAITING, _CHECKING = _STAGES = ("Downloading", "Waiting for another download", "Checking")


def free_bytes(folder: Path) -> int:
    """Returns the free space, on a Mac with the caches and local snapshots that macOS purges on demand."""
    unused_bytes = shutil.disk_usage(folder).free
    return max(unused_bytes, _important_usage_bytes(folder)) if macos_version() else unused_bytes


def _important_usage_bytes(folder: Path) -> int:
    """Returns what Finder shows as available, or 0 for a volume that does not say."""
    try:
        library = ctypes.CDLL(_CORE_FOUNDATION)
        key = ctypes.c_void_p.in_dll(library, "kCFURLVolumeAvailableCapacityForImportantUsageKey")
    except (OSError, ValueError):
        return 0
    create_url = library.CFURLCreateFromFileSystemRepresentation
    copy_property = library.CFURLCopyResourcePropertyForKey
    create_url.restype, copy_property.restype = ctypes.c_void_p, ctypes.c_bool
    path, number, capacity = os.fsencode(folder), ctypes.c_void_p(), ctypes.c_int64()
    with ExitStack() as releases:
        if url := ctypes.c_void_p(create_url(None, path, ctypes.c_long(len(path)), ctypes.c_bool(True))):
            releases.callback(library.CFRelease, url)
            if copy_property(url, key, ctypes.byref(number), None) and number:
                releases.callback(library.CFRelease, number)
                library.CFNumberGetValue(
                    number, ctypes.c_long(_CF_NUMBER_SINT64_TYPE), ctypes.byref(capacity)
                )
    return capacity.value


def run_side_by_side(
    jobs: Sequence[Callable[[], None]], cancelled: threading.Event, poll: Callable[[], None]
) -> None:
    """Runs the jobs on a few threads, and calls `poll` on this one meanwhile.

    The first failure, or Ctrl-C, sets `cancelled` and is raised. A job must then end at its next step.
    The threads are daemons, unlike those of an executor, so that one that waits on a silent connection does
    not hold up the exit.
    """
    waiting = iter(jobs)
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    lock = threading.Lock()

    def work() -> None:
        try:
            while not cancelled.is_set():
                with lock:
                    job = next(waiting, None)
                if job is None:
                    break
                job()
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    threads = [threading.Thread(target=work, name="download", daemon=True) for _ in jobs[:_THREADS]]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            if error := _next_outcome(outcomes, poll):
                raise error
    except BaseException:
        cancelled.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
        raise


def _next_outcome(
    outcomes: queue.SimpleQueue[BaseException | None], poll: Callable[[], None]
) -> BaseException | None:
    while True:
        try:
            return outcomes.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            poll()


class _Tally:
    """Sums the progress of files that different threads work on."""

    def __init__(self, files: Sequence[RemoteFile], kept_bytes: Callable[[RemoteFile], int]) -> None:
        self._lock = threading.Lock()
        self._stored_bytes = {file: kept_bytes(file) for file in files}
        self._checked_bytes: dict[RemoteFile, int] = {}
        self._stages: dict[RemoteFile, str] = {}

    def advance(self, file: RemoteFile, stage: str, done_bytes: int) -> None:
        with self._lock:
            if stage != _CHECKING:
                self._stages[file], self._stored_bytes[file] = stage, done_bytes
            elif file.size_bytes >= _SHOW_CHECK_FROM_BYTES:
                self._stages[file], self._checked_bytes[file] = stage, done_bytes

    def finish(self, file: RemoteFile) -> None:
        with self._lock:
            self._stages.pop(file, None)
            self._stored_bytes[file] = file.size_bytes

    def progress(self) -> Progress:
        with self._lock:
            stage = min(self._stages.values(), key=_STAGES.index, default=_DOWNLOADING)
            done = self._stored_bytes
            if stage == _CHECKING:
                done = {file: self._checked_bytes[file] for file in self._stages}
            return Progress(stage, sum(done.values()), sum(file.size_bytes for file in done))


class Snapshot:
    def __init__(self, cache: RepoCache, commit: str, report: Callable[[Progress], None]) -> None:
        self.folder = cache.snapshot(commit)
        self._cache = cache
        self._report = report
        self._cancelled = threading.Event()

    def holds(self, file: RemoteFile) -> bool:
        """Tells whether the cache has a file of this size, under any commit. Its checksum is not read."""
        places = (self.folder / file.name, self._cache.blob(file.digest))
        return any(place.exists() and file_bytes(place) == file.size_bytes for place in places)

    def fetch(self, *batches: Sequence[RemoteFile]) -> None:
        """Fetches the files of a batch side by side, and one batch after another."""
        if not (wanted := [file for batch in batches for file in batch if not self._is_in_place(file)]):
            return
        kept_bytes = sum(map(self._kept_bytes, wanted))
        if needed_bytes := sum(file.size_bytes for file in wanted) - kept_bytes:
            self._require_space(needed_bytes)
            logger.info(
                "Downloading %s of %s to %s%s",
                format_size(needed_bytes),
                self._cache.repo_id,
                self._cache.folder.parent,
                f", resuming after {format_size(kept_bytes)}" if kept_bytes else "",
            )
        tally = _Tally(wanted, self._kept_bytes)
        for batch in batches:
            jobs = [partial(self._fetch, file, tally) for file in batch if file in wanted]
            run_side_by_side(jobs, self._cancelled, lambda: self._report(tally.progress()))
        self._report(tally.progress())

    def _kept_bytes(self, file: RemoteFile) -> int:
        """Returns how much of a file that is not in place need not be downloaded again."""
        blob = self._cache.blob(file.digest)
        # A file that exists here has failed its check, and so has the blob behind it.
        if not (self.folder / file.name).exists() and file_bytes(blob) == file.size_bytes:
            return file.size_bytes
        return min(file_bytes(self._cache.partial(file.digest)), file.size_bytes)

    def _require_space(self, needed_bytes: int) -> None:
        self._cache.folder.mkdir(parents=True, exist_ok=True)
        if needed_bytes + _SPARE_DISK_BYTES > (room_bytes := free_bytes(self._cache.folder)):
            raise UserError(
                f"{self._cache.repo_id} needs {format_size(needed_bytes + _SPARE_DISK_BYTES)} of disk, and "
                f"{self._cache.folder.parent} has {format_size(room_bytes)} free. Make room, or point "
                "HF_HOME at a larger disk."
            )

    def _is_in_place(self, file: RemoteFile) -> bool:
        def advance(done_bytes: int) -> None:
            if file.size_bytes >= _SHOW_CHECK_FROM_BYTES:
                self._report(Progress(_CHECKING, done_bytes, file.size_bytes))

        target = self.folder / file.name
        if not target.exists():
            return False
        if is_intact(target, file, advance):
            return True
        logger.warning("The cached %s differs from the hub's, and will be replaced.", file.name)
        if target.suffix in _EDITABLE_SUFFIXES:
            logger.warning("A copy is kept as %s.", shutil.copyfile(target, f"{target}.bak"))
        return False

    def _fetch(self, file: RemoteFile, tally: _Tally) -> None:
        """Runs on a download thread, as do the methods below."""

        def advance(stage: str, done_bytes: int) -> None:
            if self._cancelled.is_set():
                raise CancelledError
            tally.advance(file, stage, done_bytes)

        blob, target = self._cache.blob(file.digest), self.folder / file.name
        blob.parent.mkdir(parents=True, exist_ok=True)
        with self._locked(file, partial(advance, _WAITING)):
            # Another process may have finished it meanwhile.
            if not is_intact(target, file, partial(advance, _CHECKING)):
                if not is_intact(blob, file, partial(advance, _CHECKING)):
                    self._download(file, advance).replace(blob)
                self._cache.link(file.digest, target)
        tally.finish(file)

    def _download(self, file: RemoteFile, advance: Callable[[str, int], None]) -> Path:
        path = self._cache.partial(file.digest)
        while True:
            kept_bytes = file_bytes(path)
            advance(_DOWNLOADING, min(kept_bytes, file.size_bytes))
            fill(path, file, partial(advance, _DOWNLOADING), self._cancelled)
            if is_intact(path, file, partial(advance, _CHECKING)):
                return path
            path.unlink()
            if not kept_bytes:
                raise UserError(
                    f"{file.name} arrived damaged: its checksum is not the one that the hub lists. Check "
                    "for a proxy that alters downloads, and try again."
                )
            logger.warning("The part of %s kept from before was damaged. Starting it again.", file.name)

    @contextmanager
    def _locked(self, file: RemoteFile, report: Callable[[int], None]) -> Iterator[None]:
        """Hold the lock that huggingface_hub takes. This waits for as long as its holder's download grows."""
        path = self._cache.lock(file.digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        seen_bytes, deadline = None, 0.0
        while True:
            try:
                lock.acquire(timeout=_LOCK_POLL_SECONDS)
                break
            except filelock.Timeout:
                partials = self._cache.blob(file.digest).parent.glob(f"{file.digest}*.incomplete")
                done_bytes = max(map(file_bytes, partials), default=0)
            report(done_bytes)
            if done_bytes != seen_bytes:
                seen_bytes, deadline = done_bytes, time.monotonic() + _LOCK_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                raise UserError(
                    f"Another process is downloading {file.name} and has stalled. Stop it, then run the "
                    "same command to resume."
                )
        try:
            yield
        finally:
            lock.release()
