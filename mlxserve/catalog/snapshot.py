"""Brings files of one commit into the cache. A file gets its name only once its checksum is right."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from mlxserve.catalog.cache import RepoCache
from mlxserve.catalog.local import file_bytes
from mlxserve.catalog.transfer import RemoteFile, fill, is_intact
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB, format_size
from mlxserve.core.wire import Progress

logger = logging.getLogger(__name__)

_EDITABLE_SUFFIXES = (".json", ".jinja")
_SPARE_DISK_BYTES = 64 * MIB
_SHOW_CHECK_FROM_BYTES = 256 * MIB
_LOCK_POLL_SECONDS = 0.25
# Longer than the other process needs to exhaust its retries, or to check a file.
_LOCK_PATIENCE_SECONDS = 300


class Snapshot:
    def __init__(self, cache: RepoCache, commit: str, report: Callable[[Progress], None]) -> None:
        self.folder = cache.snapshot(commit)
        self._cache = cache
        self._report = report

    def fetch_quietly(self, file: RemoteFile) -> Path:
        if not self._has(file):
            self._fetch(file, lambda done_bytes: None)
        return self.folder / file.name

    def fetch(self, files: Sequence[RemoteFile]) -> None:
        """In the order given."""
        if not (wanted := [file for file in files if not self._has(file)]):
            return
        total_bytes = sum(file.size_bytes for file in wanted)
        kept_bytes = sum(
            min(file_bytes(self._cache.partial(file.digest)), file.size_bytes) for file in wanted
        )
        self._require_space(total_bytes - kept_bytes)
        logger.info(
            "Downloading %s of %s to %s%s",
            format_size(total_bytes - kept_bytes),
            self._cache.repo_id,
            self._cache.folder.parent,
            f", resuming after {format_size(kept_bytes)}" if kept_bytes else "",
        )
        earlier_bytes = 0

        def advance(done_bytes: int) -> None:
            self._report(Progress("Downloading", earlier_bytes + done_bytes, total_bytes))

        for file in wanted:
            self._fetch(file, advance)
            earlier_bytes += file.size_bytes

    def _require_space(self, needed_bytes: int) -> None:
        self._cache.folder.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(self._cache.folder).free
        if needed_bytes + _SPARE_DISK_BYTES > free_bytes:
            raise UserError(
                f"{self._cache.repo_id} needs {format_size(needed_bytes + _SPARE_DISK_BYTES)} of disk, and "
                f"{self._cache.folder.parent} has {format_size(free_bytes)} free. Make room, or point "
                "HF_HOME at a larger disk."
            )

    def _has(self, file: RemoteFile) -> bool:
        target = self.folder / file.name
        if not target.exists():
            return False
        if self._check(target, file):
            return True
        logger.warning("The cached %s differs from the hub's, and will be replaced.", file.name)
        if target.suffix in _EDITABLE_SUFFIXES:
            logger.warning("A copy is kept as %s.", shutil.copyfile(target, f"{target}.bak"))
        return False

    def _check(self, path: Path, file: RemoteFile) -> bool:
        def advance(done_bytes: int) -> None:
            if file.size_bytes >= _SHOW_CHECK_FROM_BYTES:
                self._report(Progress("Checking", done_bytes, file.size_bytes))

        return is_intact(path, file, advance)

    def _fetch(self, file: RemoteFile, advance: Callable[[int], None]) -> None:
        blob, target = self._cache.blob(file.digest), self.folder / file.name
        blob.parent.mkdir(parents=True, exist_ok=True)
        with self._locked(file):
            # Another process may have finished it meanwhile.
            if self._check(target, file):
                return
            if not self._check(blob, file):
                self._download(file, advance).replace(blob)
            self._cache.link(file.digest, target)

    def _download(self, file: RemoteFile, advance: Callable[[int], None]) -> Path:
        partial = self._cache.partial(file.digest)
        while True:
            resumed = file_bytes(partial) > 0
            fill(partial, file, advance)
            if self._check(partial, file):
                return partial
            partial.unlink()
            if not resumed:
                raise UserError(
                    f"{file.name} arrived damaged: its checksum is not the one that the hub lists. Check "
                    "for a proxy that alters downloads, and try again."
                )
            logger.warning("The part of %s kept from before was damaged. Starting it again.", file.name)

    @contextmanager
    def _locked(self, file: RemoteFile) -> Iterator[None]:
        """The lock that huggingface_hub takes. Waits for as long as its holder's download grows."""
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
            self._report(Progress("Waiting for another download", done_bytes, file.size_bytes))
            if done_bytes != seen_bytes:
                seen_bytes, deadline = done_bytes, time.monotonic() + _LOCK_PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise UserError(
                    f"Another process is downloading {file.name} and has stalled. Stop it, then run the "
                    "same command to resume."
                )
        try:
            yield
        finally:
            lock.release()
