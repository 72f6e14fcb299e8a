"""What the operating system says about processes and memory. Both processes use it."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from mlxserve.core.guard import Vitals

_MACOS_PRESSURE_WARNING = 2
# The share of the last ten seconds, in percent, in which some task stalled for memory.
_LINUX_PRESSURE_PERCENT = 10
_BUSY_SHARE_OF_CORES = 0.25


def macos_version() -> int | None:
    """Returns the major version of macOS, or None on another system."""
    major = platform.mac_ver()[0].partition(".")[0]
    return int(major) if major else None


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except (psutil.Error, ValueError, OverflowError):
        return False


def resident_bytes() -> int:
    """Of this process."""
    return int(psutil.Process().memory_info().rss)


def release_freed_memory() -> None:
    """glibc keeps what tokenizers, long requests and page copies freed. Other C libraries lack this call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def cgroup_folders(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's groups for a controller and all their ancestors, each with whether it is version 2."""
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
    """For each group with a limit: the limit, and the bytes in use that the system cannot simply drop."""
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


def is_under_pressure() -> bool:
    if sys.platform == "darwin":
        level, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        name = b"kern.memorystatus_vm_pressure_level"
        ctypes.CDLL(None).sysctlbyname(
            name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return level.value >= _MACOS_PRESSURE_WARNING
    else:
        try:
            recent = Path("/proc/pressure/memory").read_text().split()[1]
            return float(recent.removeprefix("avg10=")) >= _LINUX_PRESSURE_PERCENT
        except (OSError, ValueError, IndexError):  # a kernel built without pressure accounting
            return False


class VitalsReader:
    def __init__(self) -> None:
        self._process = psutil.Process()

    def __call__(self) -> Vitals:
        """Processor use is that since the call before."""
        others_percent = psutil.cpu_percent() - self._process.cpu_percent() / (psutil.cpu_count() or 1)
        in_groups = [limit_bytes - used_bytes for limit_bytes, used_bytes in cgroup_memory()]
        return Vitals(
            available_bytes=min([psutil.virtual_memory().available, *in_groups]),
            swap_bytes=psutil.swap_memory().used,
            under_pressure=is_under_pressure(),
            cores_busy=others_percent > 100 * _BUSY_SHARE_OF_CORES,
        )
