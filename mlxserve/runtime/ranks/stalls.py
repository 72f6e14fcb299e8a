"""Names the rank that holds up a step while all are alive and answering."""

from collections.abc import Sequence

from mlxserve.runtime.ranks.messages import Heartbeat

_LEAST_SECONDS = 15
# A GPU's steps can be slow before any has been timed. This is below the supervisor's limit, to name the rank.
_LEAST_GPU_SECONDS = 45
_SLOWEST_STEPS = 4
# On a GPU, collectives count when they are built. But ranks poll while they wait, so the stuck one rests.
_RESTING_SHARE = 0.05


class StallWatch:
    def __init__(self, is_gpu: bool = False) -> None:
        self._least_seconds = _LEAST_GPU_SECONDS if is_gpu else _LEAST_SECONDS
        self.seconds = 0.0
        self._slowest_seconds = 0.0
        self._marks: object = None
        self._first: Sequence[Heartbeat] = ()

    def check(self, seconds: float, is_waiting: bool, steps: int, beats: Sequence[Heartbeat]) -> list[int]:
        """Called every `seconds`. Gives the ranks to blame, which are all if none stands out."""
        marks = (steps, beats[0].collectives)
        if not is_waiting or marks != self._marks:
            self._slowest_seconds = max(self._slowest_seconds, self.seconds)
            self.seconds, self._marks, self._first = 0, marks, beats
            return []
        self.seconds += seconds
        if self.seconds < max(self._least_seconds, _SLOWEST_STEPS * self._slowest_seconds):
            return []
        used = [now.cpu_seconds - first.cpu_seconds for now, first in zip(beats, self._first, strict=True)]
        most_collectives = max(beat.collectives for beat in beats)
        behind = [rank for rank, beat in enumerate(beats) if beat.collectives < most_collectives]
        resting = [rank for rank, each in enumerate(used) if each < _RESTING_SHARE * self.seconds]
        return behind or resting or list(range(len(beats)))
