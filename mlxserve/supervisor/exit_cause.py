"""Works out why an engine process ended, and whether its requests can have had a part in that."""

import math
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mlxserve.core.ranks import GROUP_LOST, RankSettings
from mlxserve.system import is_under_pressure, macos_version

# The words of Python, NumPy and C++, of MLX's allocators, and of Metal.
_OUT_OF_MEMORY = ("MemoryError", "bad_alloc", "malloc]", "Insufficient Memory", "ErrorOutOfMemory")
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
# Metal discards every program's work when one of them faults.
_ANOTHERS_FAULT = "InnocentVictim"
# macOS ends GPU work that holds up the display.
_HELD_UP_DISPLAY = "Interactivity"
_CAUSE_CHARS = 400
# A large process takes seconds to give back its memory, and only then is seen to have ended.
_RECENT_SECONDS = 15
_VMSTAT = Path("/proc/vmstat")


@dataclass(frozen=True)
class ExitCause:
    """Why an engine ended, and what that means for its requests and for the next engine."""

    cause: str
    """One line, with no full stop."""
    is_from_outside: bool = False
    lacked_memory: bool = False
    is_stall: bool = False
    names_rank: bool = False

    @property
    def step_was_too_long(self) -> bool:
        """Whether macOS ended a step for its length, which is our choice and no request's fault."""
        return _HELD_UP_DISPLAY in self.cause

    def in_group(self, ranks: RankSettings | None) -> Self:
        """Return the cause with its rank named. The engine process is itself the first of the ranks."""
        if ranks is None or self.names_rank:
            return self
        return replace(self, cause=f"{ranks.label(0)} was lost: {self.cause}")


def diagnose(status: int | None, last_line: str, memory_was_short: bool) -> ExitCause:
    if status == -signal.SIGKILL and memory_was_short:
        return ExitCause("the system killed it for lack of memory", lacked_memory=True)
    words = last_line.rstrip(".")[:_CAUSE_CHARS]
    if status == GROUP_LOST:
        return ExitCause(words, is_from_outside=True, names_rank=True)
    if status is not None and status < 0:
        ending = f"it was ended by the signal '{signal.strsignal(-status)}'"
        if -status in _SENT_BY_OTHERS:
            return ExitCause(ending, is_from_outside=True)
        # A GPU error in a completion handler is printed, and then aborts.
        words = f"{ending} after: {words}" if words and status == -signal.SIGABRT else ending
    return ExitCause(
        words or f"it exited with status {status}",
        is_from_outside=_ANOTHERS_FAULT in words,
        lacked_memory=any(sign in words for sign in _OUT_OF_MEMORY),
    )


class OomDetector:
    """Tells the system's kill for lack of memory from anybody else's, since the signal is the same.

    Linux counts those kills, of any process. macOS only shows pressure, which the kill itself relieves.
    Either is a sign only if it is recent.
    """

    def __init__(self) -> None:
        self._kills = _kills_for_memory()
        self._seen_at = -math.inf
        self._is_mac = macos_version() is not None

    def look(self) -> None:
        before, self._kills = self._kills, _kills_for_memory()
        if self._kills > before or (self._is_mac and is_under_pressure()):
            self._seen_at = time.monotonic()

    def ran_short(self) -> bool:
        self.look()
        return time.monotonic() - self._seen_at < _RECENT_SECONDS


def _kills_for_memory() -> int:
    try:
        return int(dict(line.split() for line in _VMSTAT.read_text().splitlines())["oom_kill"])
    except (OSError, ValueError, KeyError):
        return 0
