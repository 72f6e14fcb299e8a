"""Decides where each Metal kernel runs, and where its fallback in plain MLX does."""

import math
import statistics
from dataclasses import dataclass

from mlxserve.ops.metal.registry import KERNELS, Kernel, kernel_named

# A fallback has to win by more than the noise of a timing.
_FALLBACK_MARGIN = 0.9


@dataclass(frozen=True)
class Timing:
    """Records how long a kernel and its fallback took on one size of step. The fields are stored as JSON."""

    kernel: str
    rows: int
    depth_tokens: int
    """1 for a kernel that is not timed at depths."""
    kernel_seconds: float
    twin_seconds: float
    """The fallback's time. Stored timings and `doctor`'s JSON use this name."""

    def __post_init__(self) -> None:
        kernel_named(self.kernel)

    @property
    def fallback_wins(self) -> bool:
        return self.twin_seconds < _FALLBACK_MARGIN * self.kernel_seconds


@dataclass(frozen=True)
class KernelChoice:
    """Holds the names of the kernels that passed the self-check, and their timings."""

    verified: frozenset[str] = frozenset(KERNELS)
    timings: tuple[Timing, ...] = ()

    def __post_init__(self) -> None:
        for name in self.verified:
            kernel_named(name)

    def is_slower_throughout(self, name: str) -> bool:
        """Tell whether a kernel's fallback wins on the whole, for a choice that must hold at every size."""
        ratios = [each.twin_seconds / each.kernel_seconds for each in self.timings if each.kernel == name]
        return bool(ratios) and statistics.geometric_mean(ratios) < _FALLBACK_MARGIN

    def uses(self, kernel: Kernel, rows: int, depth_tokens: int = 1) -> bool:
        """Go by the nearest timing. With none, a verified kernel is used."""

        def distance(timing: Timing) -> float:
            return abs(math.log(timing.rows / rows)) + abs(math.log(timing.depth_tokens / depth_tokens))

        timings = (each for each in self.timings if each.kernel == kernel.name)
        nearest = min(timings, key=distance, default=None)
        is_usable = kernel.name in self.verified and rows <= kernel.most_rows
        return is_usable and not (nearest and nearest.fallback_wins)
