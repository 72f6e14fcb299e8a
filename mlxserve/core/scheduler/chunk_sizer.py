"""Sizes prefill chunks by time, from how long the last ones took."""

import math

from mlxserve.core.step import Step

# With nobody streaming, only a newcomer waits for the step, and longer chunks are more efficient.
_UNWATCHED_FACTOR = 4
# Where decoding alone takes the whole allowance, prompts still get as much time again.
_DECODE_FACTOR = 2
_DECODE_WEIGHT = 0.25
LEAST_CHUNK_TOKENS = 16
"""Shorter chunks are hardly quicker, since every step reads the weights."""
UNMEASURED_STEP_TOKENS = 64
"""A step prefills this many until one is timed. Two are launched by then, and a GPU may do 30 a second."""


class ChunkSizer:
    """Estimates how much prefill fits into a step without pausing the streams for long.

    Work is counted in tokens at depth 0. At `even_depth_tokens`, attention has doubled a token's cost.
    """

    def __init__(self, step_seconds: float | None, even_depth_tokens: int) -> None:
        self._step_seconds = step_seconds
        self._even_depth_tokens = even_depth_tokens
        self._seconds_per_work: float | None = None
        self._decode_seconds = 0.0
        self._seconds_per_tower_work: float | None = None

    def work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self._even_depth_tokens)

    def tokens_within(self, start: int, work: float) -> float:
        """Returns how many tokens from `start` on amount to this much work."""
        depth = self._even_depth_tokens + start
        return math.sqrt(depth * depth + 2 * self._even_depth_tokens * max(work, 0)) - depth

    def allowed_work(self, is_streaming: bool) -> float:
        """Returns how much prefill work the next step may hold."""
        if self._step_seconds is not None and self._seconds_per_work is None:
            return self.work(0, UNMEASURED_STEP_TOKENS)
        if not self._seconds_per_work:
            return math.inf
        return self._allowed_seconds(is_streaming) / self._seconds_per_work

    def as_prefill_work(self, tower_work: float) -> float:
        """Returns the prefill that takes as long as this work of the vision tower's.

        Until both have been timed, a block takes all that a step may hold.
        """
        if self._seconds_per_tower_work is None or not self._seconds_per_work:
            allowed = self.allowed_work(is_streaming=False)
            return allowed if math.isfinite(allowed) else 0
        return tower_work * self._seconds_per_tower_work / self._seconds_per_work

    def note_encoding(self, tower_work: float, seconds: float) -> None:
        self._seconds_per_tower_work = seconds / tower_work

    def note(self, step: Step, seconds: float) -> None:
        if self._step_seconds is None or step.speculates:
            return
        prefills = [chunk for chunk in step.chunks if chunk.count > 1]
        decodes = sum(chunk.count == 1 for chunk in step.chunks)
        if not prefills:
            self._decode_seconds += _DECODE_WEIGHT * (seconds - self._decode_seconds) * bool(decodes)
            return
        rate = seconds / sum(self.work(chunk.start, chunk.count) for chunk in prefills)
        # A short prompt is dear by the token, which says nothing against long chunks unless it overran.
        has_overrun = seconds > self._allowed_seconds(is_streaming=decodes > 0)
        if not self._seconds_per_work or rate < self._seconds_per_work or has_overrun:
            self._seconds_per_work = rate

    def _allowed_seconds(self, is_streaming: bool) -> float:
        seconds = (self._step_seconds or math.inf) * (1 if is_streaming else _UNWATCHED_FACTOR)
        return max(seconds, _DECODE_FACTOR * self._decode_seconds)
