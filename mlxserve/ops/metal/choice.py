"""Where each Metal kernel runs, and where its twin in plain MLX does."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

Kernel = Literal["attention", "rotate", "swiglu", "route", "combine", "top_k", "delta"]
KERNELS: tuple[Kernel, ...] = get_args(Kernel)

# A twin has to win by more than the noise of a timing.
_TWIN_MARGIN = 0.9


@dataclass(frozen=True)
class Timing:
    kernel: Kernel
    rows: int
    depth_tokens: int
    """1 for every kernel but attention, since no other depends on it."""
    kernel_seconds: float
    twin_seconds: float

    @property
    def twin_wins(self) -> bool:
        return self.twin_seconds < _TWIN_MARGIN * self.kernel_seconds


@dataclass(frozen=True)
class KernelChoice:
    sound: frozenset[Kernel] = frozenset(KERNELS)
    timings: tuple[Timing, ...] = ()

    def uses(self, kernel: Kernel, rows: int, depth_tokens: int = 1) -> bool:
        """Goes by the nearest timing. With none, a sound kernel is used."""

        def distance(timing: Timing) -> float:
            return abs(math.log(timing.rows / rows)) + abs(math.log(timing.depth_tokens / depth_tokens))

        nearest = min((each for each in self.timings if each.kernel == kernel), key=distance, default=None)
        return kernel in self.sound and not (nearest and nearest.twin_wins)
