"""Counts how many threads this process can really run at once. More would spin against each other."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mlxserve.system import cgroup_folders


def usable_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may run on, within its cgroup's quota."""
    if sys.platform == "linux":
        processors = os.sched_getaffinity(0)
    else:
        processors = range(os.cpu_count() or 1)
    cores = len({_core_of(processor, root) for processor in processors})
    return max(1, int(min([cores, *_quotas(root)])))


def _core_of(processor: int, root: Path) -> str:
    """Hyperthreads share a core's vector units, so a second one adds nothing."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(processor)


def _quotas(root: Path) -> Iterator[float]:
    """In processors, for the process's cgroups and all above them."""
    for folder, is_v2 in cgroup_folders(root, "cpu"):
        files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        # No limit is an absent file, "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0:
                yield quota / period
