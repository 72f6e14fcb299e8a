"""Divides a machine's cores among the ranks that run the CPU kernels on it."""

import contextlib
import os
import sys
from dataclasses import replace

from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.ops.cpu.threads import usable_threads


def take_cores(settings: EngineSettings, rank: int, device: DeviceInfo) -> EngineSettings:
    """Gives a rank its share of the cores. Call it before any thread that computes or communicates."""
    if settings.ranks is None or device.is_gpu or settings.attention == "gather":
        return settings
    beside = settings.ranks.beside(rank)
    threads = settings.threads or max(usable_threads() // len(beside), 1)
    if sys.platform == "linux":
        # The ring polls without yielding. On another rank's core, it would hold up the rank that it awaits.
        processors = sorted(os.sched_getaffinity(0))
        if (count := len(processors) // len(beside)) >= threads:
            first = beside.index(rank) * count
            os.sched_setaffinity(0, processors[first : first + count])
            # MLX's threads wake each other in turn. As batch threads, each finishes before the next runs.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return replace(settings, threads=threads)
