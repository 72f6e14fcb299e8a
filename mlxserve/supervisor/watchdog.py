"""Tells an engine that has stalled from one that is slow."""

import os
import time
from dataclasses import dataclass

from mlxserve.supervisor.exit_cause import ExitCause
from mlxserve.supervisor.timeouts import Timeouts
from mlxserve.system import cpu_seconds, is_stopped

CHECK_EVERY_SECONDS = 0.5
# Less of a core than this is what idle threads use.
_WORKING_SHARE = 0.01
_CROWD_PER_CORE = 3
# How many times its slowest step an engine may take before it is unhealthy, frozen and spinning.
_UNHEALTHY_STEPS, _FROZEN_STEPS, _SPINNING_STEPS = 2, 4, 10
# llama.cpp's users measured about this for wiring memory that macOS had unwired.
_WIRED_BYTES_PER_SECOND = 50 * 10**9


@dataclass(frozen=True)
class Activity:
    """What the operating system says about an engine process at one moment."""

    cpu_seconds: float = 0
    is_suspended: bool = False
    is_crowded: bool = False
    """Other programs may be keeping it from the processor."""


def activity_of(pid: int) -> Activity:
    crowd = _CROWD_PER_CORE * (os.cpu_count() or 1)
    try:
        is_crowded = os.getloadavg()[0] > crowd
    except OSError:  # without a file descriptor the processor time is unknown too, so it must not count
        is_crowded = True
    return Activity(cpu_seconds(pid), is_stopped(pid), is_crowded)


class Watchdog:
    """Measures how long a busy engine has gone without a step, and says when to kill it.

    It sums check by check, so time in which this process was suspended or the Mac asleep does not count.
    """

    def __init__(self, timeouts: Timeouts, slowest_seconds: float = 0) -> None:
        self.seconds = 0.0
        self._timeouts = timeouts
        self._slowest_seconds = slowest_seconds
        self._checked_at = self._heard_at = time.monotonic()
        self._first: tuple[float, Activity] | None = None
        self.is_gpu = False
        """An engine that waits for its GPU uses no processor time, so that says nothing about it."""

    @property
    def is_unhealthy(self) -> bool:
        return self.seconds > self._limit(self._timeouts.unhealthy_seconds, _UNHEALTHY_STEPS)

    def allow_for_wiring(self, size_bytes: int) -> None:
        """Counts the wiring of this much memory as a slow step, since any step may have to wait for it."""
        self._slowest_seconds = max(self._slowest_seconds, size_bytes / _WIRED_BYTES_PER_SECOND)

    def reset(self, was_step: bool = False) -> None:
        if was_step:
            self._slowest_seconds = max(self._slowest_seconds, self.seconds)
        self.seconds, self._first = 0, None
        self._checked_at = self._heard_at = time.monotonic()

    def note_idle(self) -> bool:
        """Record that the engine owes nothing. Return False once it is time to ping it."""
        self._checked_at = time.monotonic()
        return self._checked_at - self._heard_at < self._timeouts.ping_seconds

    def check(self, activity: Activity, is_loading: bool) -> ExitCause | None:
        now, timeouts = time.monotonic(), self._timeouts
        self.seconds += min(now - self._checked_at, 2 * CHECK_EVERY_SECONDS)
        self._checked_at = now
        since_seconds, first = self._first = self._first or (self.seconds, activity)
        works = activity.cpu_seconds - first.cpu_seconds > _WORKING_SHARE * (self.seconds - since_seconds)
        if activity.is_suspended and self.seconds > timeouts.frozen_seconds:
            return ExitCause(f"it was suspended for {self.seconds:.0f} s", is_from_outside=True)
        if is_loading:  # it may be waiting for a child, or for a disk
            limit_seconds = timeouts.dead_seconds
        elif works or activity.is_crowded or self.is_gpu:
            limit_seconds = self._limit(timeouts.spinning_seconds, _SPINNING_STEPS)
        else:
            limit_seconds = self._limit(timeouts.frozen_seconds, _FROZEN_STEPS)
        if self.seconds > limit_seconds:
            return ExitCause(f"it made no progress for {self.seconds:.0f} s", is_stall=True)
        return None

    def _limit(self, least_seconds: float, steps: int) -> float:
        return min(max(least_seconds, steps * self._slowest_seconds), self._timeouts.dead_seconds)
