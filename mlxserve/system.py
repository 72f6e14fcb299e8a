"""Reads what the operating system says about processes and memory. Both processes use it."""

import contextlib
import ctypes
import os
import platform
import plistlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from mlxserve.core.memory.thrash_detector import SystemStats

_MACOS_PRESSURE_WARNING = 2
# The share of the last ten seconds, in percent, in which some task stalled for memory.
_LINUX_PRESSURE_PERCENT = 10
_BUSY_SHARE_OF_CORES = 0.25
_C_LIBRARY = ctypes.CDLL(None)
# macOS's `rusage_info_v0` in 64-bit words, and the place of `ri_phys_footprint` in it.
_RUSAGE_V0_WORDS, _RUSAGE_FOOTPRINT_WORD = 12, 9
# M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
_GLIBC_OPTIONS = {-1: 2 << 20, -3: 1 << 20, -8: 1}

T = TypeVar("T")

# What `tmutil addexclusion` writes. The mark stays with the item, and covers all that a folder holds.
_ATTRIBUTE = b"com.apple.metadata:com_apple_backup_excludeItem"
_VALUE = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)


def _or_none(read: Callable[[], T]) -> T | None:
    """Returns a figure, or None if psutil fails, as it does on a macOS that is newer than it knows."""
    try:
        return read()
    except (psutil.Error, OSError, RuntimeError, ValueError, OverflowError):
        return None


def macos_version() -> int | None:
    """Returns the major version of macOS, or None on another system."""
    major = platform.mac_ver()[0].partition(".")[0]
    return int(major) if major else None


def is_stopped(pid: int) -> bool:
    status = _or_none(lambda: psutil.Process(pid).status())
    return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def is_own_process(pid: int) -> bool:
    return _or_none(lambda: psutil.Process(pid).uids().real) == os.getuid()


def cpu_seconds(pid: int) -> float:
    """Returns the processor time that a process has used, or 0 if that cannot be read."""
    times = _or_none(lambda: psutil.Process(pid).cpu_times())
    return times.user + times.system if times else 0


def total_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def resident_bytes() -> int:
    """Returns the resident size of this process, or 0 if that cannot be read."""
    return _or_none(lambda: psutil.Process().memory_info().rss) or 0


def held_bytes() -> int:
    """Returns the memory that this process keeps from others, or 0 if that cannot be read.

    On macOS that is the physical footprint, since the resident size there counts pages that were freed.
    """
    if read := getattr(_C_LIBRARY, "proc_pid_rusage", None):
        usage = (ctypes.c_uint64 * _RUSAGE_V0_WORDS)()
        if read(os.getpid(), 0, usage) == 0:
            return int(usage[_RUSAGE_FOOTPRINT_WORD])
    return resident_bytes()


def release_freed_memory() -> None:
    """Has the C allocator give the system what tokenizers, long requests and page copies have freed."""
    if trim := getattr(_C_LIBRARY, "malloc_trim", None):
        trim(0)
    elif relieve := getattr(_C_LIBRARY, "malloc_zone_pressure_relief", None):
        relieve(None, ctypes.c_size_t(0))


def free_large_blocks_at_once() -> None:
    """Has glibc return large blocks as they are freed, and keep one heap for all threads.

    By default it keeps freed blocks of up to 32 MiB in a heap for each thread, where no other can reuse them.
    """
    if configure := getattr(_C_LIBRARY, "mallopt", None):
        for option, value in _GLIBC_OPTIONS.items():
            configure(option, value)


def cgroup_folders(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yields this process's groups for a controller and their ancestors, and whether each is version 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group_name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(group_name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor, not controllers


def cgroup_memory(root: Path = Path("/")) -> list[tuple[int, int]]:
    """Returns each group's limit, and the bytes in use there that the system cannot simply drop."""
    groups = []
    for folder, is_v2 in cgroup_folders(root, "memory"):
        try:
            limit_bytes = int((folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).read_text())
        except (OSError, ValueError):  # not mounted here, or "max"
            continue
        used_bytes = 0
        with contextlib.suppress(OSError, ValueError, KeyError):
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used_bytes = int(figures["anon" if is_v2 else "total_rss"])
        groups.append((limit_bytes, used_bytes))
    return groups


def sysctl(name: str) -> int | None:
    """Returns one of macOS's 32-bit kernel values, or None if this system lacks it."""
    if (read := getattr(ctypes.CDLL(None), "sysctlbyname", None)) is None:
        return None
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    has_failed = read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return None if has_failed else value.value


def is_under_pressure() -> bool:
    if (level := sysctl("kern.memorystatus_vm_pressure_level")) is not None:
        return level >= _MACOS_PRESSURE_WARNING
    try:
        recent = Path("/proc/pressure/memory").read_text().split()[1]
        return float(recent.removeprefix("avg10=")) >= _LINUX_PRESSURE_PERCENT
    except (OSError, ValueError, IndexError):  # a kernel built without pressure accounting
        return False


def reclaimable_memory_bytes() -> int | None:
    """Returns the available memory, which on a Mac here includes what it would compress to make room."""
    if percent := sysctl("kern.memorystatus_level"):
        return total_memory_bytes() * percent // 100
    return available_memory_bytes()


def available_memory_bytes() -> int | None:
    """Returns the memory that other programs are not using, or None if the system does not say."""
    # A group of version 1 without a limit has a huge one.
    figures = [limit - used for limit, used in cgroup_memory() if limit <= total_memory_bytes()]
    if memory := _or_none(psutil.virtual_memory):
        figures.append(memory.available)
    elif percent := sysctl("kern.memorystatus_level"):
        # This level counts active pages too, and macOS keeps about as many inactive as active.
        figures.append(total_memory_bytes() * percent // 200)
    return min(figures, default=None)


class SystemStatsReader:
    """Reads the state of the machine. A figure that cannot be read is left out, and never raises."""

    def __init__(self) -> None:
        self._process = psutil.Process()

    def __call__(self) -> SystemStats:
        """Returns the present figures, with the processor's use since the call before."""
        others_percent = _or_none(
            lambda: psutil.cpu_percent() - self._process.cpu_percent() / (os.cpu_count() or 1)
        )
        return SystemStats(
            available_bytes=available_memory_bytes(),
            swap_bytes=_or_none(lambda: psutil.swap_memory().used),
            under_pressure=is_under_pressure(),
            cores_busy=(others_percent or 0) > 100 * _BUSY_SHARE_OF_CORES,
        )


def exclude_from_time_machine(path: Path) -> None:
    """Marks a file or folder, since Time Machine ignores CACHEDIR.TAG. A disk that cannot is passed over."""
    if macos_version() is not None:
        # Python has no os.setxattr on macOS. The last two arguments are a position and options.
        ctypes.CDLL(None).setxattr(os.fsencode(path), _ATTRIBUTE, _VALUE, ctypes.c_size_t(len(_VALUE)), 0, 0)
