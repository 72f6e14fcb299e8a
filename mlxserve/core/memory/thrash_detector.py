"""Detects steps that memory pressure or swapping has slowed, and says how small the pool must become."""

from dataclasses import dataclass

from mlxserve.core.step import Step
from mlxserve.core.units import MIB, format_size

# With pressure or swapping to explain it, this slowdown is a collapse.
_EXPLAINED_SLOWDOWN = 4
# Without, it takes this much, idle cores, and a pool that has grown since steps were quick.
_UNEXPLAINED_SLOWDOWN = 20
# One slow step may be a resize or a kernel being compiled.
_SLOW_STEPS = 3
_SLOW_SECONDS = 1
# Below this, a step's time is mostly noise.
_SHORTEST_SECONDS = 0.002
_SWAP_GROWTH_BYTES = 64 * MIB
_EVIDENCE_SECONDS = 10
_HOLD_SECONDS = 60
_MAX_HOLD_SECONDS = 3600
_BASELINE_WEIGHT = 0.1


@dataclass(frozen=True)
class SystemStats:
    """The state of the machine. None stands for a figure that the system did not give."""

    available_bytes: int | None = None
    swap_bytes: int | None = None
    under_pressure: bool = False
    cores_busy: bool = False
    """Whether other programs' work keeps the cores busy."""


def size_class(step: Step) -> tuple[int, int]:
    """Return a step's class, within which batch and depth each differ by a factor of two at most."""
    tokens = sum(chunk.count for chunk in step.chunks)
    pairs = sum(chunk.count * (chunk.start + chunk.count) for chunk in step.chunks)
    return tokens.bit_length(), pairs.bit_length()


class ThrashDetector:
    """Compares each step's time with that of earlier steps of its size, and caps the pool on a collapse."""

    def __init__(self) -> None:
        self._baselines: dict[tuple[int, int], float] = {}
        self._quick_pages = 0
        """The size of the pool at the last step that was quick."""
        self._slow_steps, self._slow_seconds = 0, 0.0
        self._system_stats: SystemStats | None = None
        self._swap_mark: tuple[float, int | None] = (0.0, None)
        self._evidence, self._evidence_until = "", 0.0
        self._cap_pages, self._cap_until = 0, 0.0
        self._hold_seconds = _HOLD_SECONDS / 2

    def cap_pages(self, now: float) -> int | None:
        return self._cap_pages if now < self._cap_until else None

    def note_system_stats(self, system_stats: SystemStats, now: float) -> None:
        marked_at, marked_bytes = self._swap_mark
        growth_bytes = (
            0
            if system_stats.swap_bytes is None or marked_bytes is None
            else system_stats.swap_bytes - marked_bytes
        )
        if growth_bytes >= _SWAP_GROWTH_BYTES or system_stats.under_pressure:
            swapping = f"swap grew by {format_size(growth_bytes)}"
            self._evidence = "memory is under pressure" if system_stats.under_pressure else swapping
            self._evidence_until = now + _EVIDENCE_SECONDS
        if marked_bytes is None or now - marked_at > _EVIDENCE_SECONDS:
            self._swap_mark = (now, system_stats.swap_bytes)
        self._system_stats = system_stats

    def note_step(self, step: Step, seconds: float, now: float) -> str | None:
        """Record a step's time. On a collapse, cap the pool at half its size and return what was seen."""
        bucket, seconds = size_class(step), max(seconds, _SHORTEST_SECONDS)
        # The pool grows just as the depth does, so a collapse often begins in a class not seen before.
        baseline = self._baselines.get(bucket) or 2 * self._baselines.get((bucket[0], bucket[1] - 1), 0)
        if not baseline or seconds < _EXPLAINED_SLOWDOWN * baseline:
            self._slow_steps, self._slow_seconds, self._quick_pages = 0, 0, step.pool_pages
            known = self._baselines.setdefault(bucket, min(seconds, baseline or seconds))
            # While memory is short, slower must not become the new normal, or a gradual collapse goes unseen.
            if seconds < known or now >= self._evidence_until:
                self._baselines[bucket] += _BASELINE_WEIGHT * (seconds - known)
            return None
        self._slow_steps += 1
        self._slow_seconds += seconds
        if self._slow_steps < _SLOW_STEPS or self._slow_seconds < _SLOW_SECONDS:
            return None
        cause = self._cause(seconds / baseline, step.pool_pages > self._quick_pages, now)
        cap_pages = self.cap_pages(now)
        # A pool still above its cap is as small as its requests allow.
        if cause is None or (cap_pages is not None and step.pool_pages > cap_pages):
            return None
        self._slow_steps, self._slow_seconds = 0, 0
        self._cap_pages = step.pool_pages // 2
        if cap_pages is not None:
            return None  # the same collapse: it halves again, but is not said again or held for longer
        # A collapse that comes straight back is held off for longer each time.
        is_relapse = now < self._cap_until + self._hold_seconds
        self._hold_seconds = min(2 * self._hold_seconds, _MAX_HOLD_SECONDS) if is_relapse else _HOLD_SECONDS
        self._cap_until = now + self._hold_seconds
        return f"Steps take {seconds / baseline:.0f} times as long as before, and {cause}"

    def _cause(self, slowdown: float, has_grown: bool, now: float) -> str | None:
        if now < self._evidence_until:
            return self._evidence
        cores_busy = self._system_stats is not None and self._system_stats.cores_busy
        if slowdown >= _UNEXPLAINED_SLOWDOWN and has_grown and not cores_busy:
            return "only the KV pool has changed"
        return None
