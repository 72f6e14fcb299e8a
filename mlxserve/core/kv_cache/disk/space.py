"""Keeps the disk cache of all models within its size and age, removing what was used longest ago."""

import contextlib
import errno
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mlxserve.core.kv_cache.disk.files import LABEL_NAME, UNFINISHED_SUFFIX, VERSION_FOLDER
from mlxserve.core.memory.ledger import OUT_OF_DESCRIPTORS
from mlxserve.core.units import GIB

DEFAULT_MOST_BYTES = 32 * GIB
KEPT_SECONDS = 14 * 24 * 3600
"""How long a prompt stays without being used."""
_DEFAULT_SHARE = 1 / 4
_RESERVE_SHARE, _MOST_RESERVE_BYTES = 0.05, 8 * GIB
# A scan frees two portions, and its writer fills one before the next. So two servers on one folder stay
# within the bound, and each further one may overshoot it by a portion.
_PORTIONS = 16
_ABANDONED_SECONDS = 600
# A scan keeps at most this many dates, however many files there are.
_MOST_DATES = 4096
# The cache may be linked into a folder that holds other things, so only names that we make are touched.
_HASH = re.compile("[0-9a-f]{32}")
_FILE_NAME = re.compile(rf"{_HASH.pattern}|tmp\w{{8}}{re.escape(UNFINISHED_SUFFIX)}")


class CachedFile(NamedTuple):
    """Describes one file of the cache."""

    wanted_ns: int
    path: str
    size_bytes: int


def model_folders(folder: Path) -> list[Path]:
    entries = _entries(folder / VERSION_FOLDER)
    return [Path(entry.path) for entry in entries if _HASH.fullmatch(entry.name) and entry.is_dir()]


def files_of(model_folder: Path) -> Iterator[CachedFile]:
    for entry in _entries(model_folder):
        with contextlib.suppress(OSError):  # another server has removed it
            if _FILE_NAME.fullmatch(entry.name) and entry.is_file():
                status = entry.stat(follow_symlinks=False)
                yield CachedFile(status.st_mtime_ns, entry.path, status.st_size)


def expire(folder: Path) -> None:
    """Removes the files, of any model, that have not been used for too long."""
    with contextlib.suppress(OSError):  # no file descriptor is left, so this waits for the next call
        for _ in _all_files(folder):
            pass


def remove_everywhere(folder: Path, keys: Collection[bytes]) -> None:
    """Removes the files of these keys for every model, since only a loaded engine knows its own folder."""
    names = {key.hex() for key in keys}
    for model_folder in model_folders(folder):
        for entry in _entries(model_folder):
            if entry.name in names:
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)


def bound_bytes(folder: Path, asked_bytes: int | None, used_bytes: int) -> int:
    """Returns the most that the cache may take. Even a size that was asked for never fills the disk."""
    disk = shutil.disk_usage(next(each for each in (folder, *folder.absolute().parents) if each.exists()))
    spare_bytes = disk.free + used_bytes - int(min(disk.total * _RESERVE_SHARE, _MOST_RESERVE_BYTES))
    if asked_bytes is None:
        asked_bytes = min(DEFAULT_MOST_BYTES, int(spare_bytes * _DEFAULT_SHARE))
    return max(min(asked_bytes, spare_bytes), 0)


class Space:
    """Tracks how much disk space one writer may still use.

    It scans the folder only now and then, since that reads every name.
    """

    def __init__(self, folder: Path, asked_bytes: int | None) -> None:
        self._folder = folder
        self._asked_bytes = asked_bytes
        self._allowance_bytes = self._used_bytes = 0
        self.bound_bytes = DEFAULT_MOST_BYTES if asked_bytes is None else asked_bytes
        """The bound as of the last call."""

    def make_room(self, size_bytes: int) -> None:
        """Makes room for a file. The bound follows the free disk, which other programs change at any time."""
        self.bound_bytes = bound_bytes(self._folder, self._asked_bytes, self._used_bytes)
        if size_bytes > min(self._allowance_bytes, self.bound_bytes - self._used_bytes):
            self._scan(size_bytes)
        if size_bytes > self._allowance_bytes:
            raise OSError(errno.ENOSPC, "the disk is nearly full, or --swap-space is too small")

    def note_written(self, size_bytes: int) -> None:
        self._allowance_bytes -= size_bytes
        self._used_bytes += size_bytes

    def _scan(self, wanted_bytes: int) -> None:
        dates = _bytes_by_date(_all_files(self._folder))
        used_bytes = sum(size_bytes for _, size_bytes in dates)
        self.bound_bytes = bound_bytes(self._folder, self._asked_bytes, used_bytes)
        portion_bytes = self.bound_bytes // _PORTIONS
        if wanted_bytes <= self.bound_bytes // 2:
            portion_bytes = max(portion_bytes, wanted_bytes)
        if dates and (excess_bytes := used_bytes - self.bound_bytes + 2 * portion_bytes) > 0:
            used_bytes = self._remove_oldest(dates, excess_bytes)
        self._allowance_bytes, self._used_bytes = portion_bytes, used_bytes

    def _remove_oldest(self, dates: list[tuple[int, int]], excess_bytes: int) -> int:
        """Removes at least this much, and returns what is left. It scans again, so as to keep no names."""
        cutoff_ns = left_bytes = 0
        for cutoff_ns, size_bytes in dates:  # noqa: B007
            if size_bytes >= excess_bytes:
                break
            excess_bytes -= size_bytes
        for file in _all_files(self._folder):
            # Many files may share the cutoff's date, and of those only the excess goes.
            if file.wanted_ns > cutoff_ns or (file.wanted_ns == cutoff_ns and excess_bytes <= 0):
                left_bytes += file.size_bytes
                continue
            excess_bytes -= file.size_bytes * (file.wanted_ns == cutoff_ns)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
        return left_bytes


def _bytes_by_date(files: Iterable[CachedFile]) -> list[tuple[int, int]]:
    """Returns the files' sizes by date, oldest first. Among many, neighbours share the later date."""
    sizes: dict[int, int] = {}
    for file in files:
        sizes[file.wanted_ns] = sizes.get(file.wanted_ns, 0) + file.size_bytes
        if len(sizes) > _MOST_DATES:
            sizes = _merged(sorted(sizes.items()))
    return sorted(sizes.items())


def _merged(dates: list[tuple[int, int]]) -> dict[int, int]:
    """Joins runs of neighbouring dates under the last of each, which leaves at most about half of them."""
    sizes: dict[int, int] = {}
    most_bytes, run_bytes = 4 * sum(size for _, size in dates) // _MOST_DATES, 0
    for index, (wanted_ns, size_bytes) in enumerate(dates, 1):
        run_bytes += size_bytes
        if index == len(dates) or run_bytes + dates[index][1] > most_bytes:
            sizes[wanted_ns], run_bytes = run_bytes, 0
    return sizes


def _all_files(folder: Path) -> Iterator[CachedFile]:
    for model_folder in model_folders(folder):
        yield from _pruned(model_folder)


def _pruned(model_folder: Path) -> Iterator[CachedFile]:
    """Yields a model's files, but removes those that have expired or that killed writers have left.

    The folder goes too once it has been empty for a while.
    """
    now_ns, is_empty = time.time_ns(), True
    for file in files_of(model_folder):
        is_empty = False
        most_seconds = _ABANDONED_SECONDS if file.path.endswith(UNFINISHED_SUFFIX) else KEPT_SECONDS
        # A date far ahead comes from a clock that was wrong, and would otherwise never pass.
        if abs(now_ns - file.wanted_ns) < most_seconds * 10**9:
            yield file
            continue
        with contextlib.suppress(OSError):
            os.unlink(file.path)
    with contextlib.suppress(OSError):
        if is_empty and now_ns - model_folder.stat().st_mtime_ns > _ABANDONED_SECONDS * 10**9:
            (model_folder / LABEL_NAME).unlink(missing_ok=True)
            model_folder.rmdir()


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Lists a folder. Raises OSError only for a lack of file descriptors, which is not an empty folder."""
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.is_symlink())
    except OSError as error:
        if error.errno in OUT_OF_DESCRIPTORS:
            raise
