"""Measures what speculation costs on this machine, and finds how many drafts are worth verifying."""

from collections.abc import Sequence
from typing import Literal

from mlxserve.core.step import Step

Source = Literal["ngram", "model"]
"""A model is a draft model or an MTP head, of which an engine has at most one."""

# The cost of one draft is counted in plain steps, for a batch of one. Before it has been measured, it only
# has to be low enough for drafts to be tried.
_FIRST_COSTS: dict[Source, float] = {"ngram": 0.12, "model": 0.3}
_LOWEST_COST, _HIGHEST_COST = 0.02, 2.0
_LEARNING_RATE = 0.25
# A high cost fades with every step, so that one bad moment does not rule a size out for good.
_FADING = 0.999
# All costs are relative to a plain step, whose time drifts with depth and load. So it is measured again.
_STALE_STEPS = 64
_LARGEST_JUMP = 1.5
_LEAST_GAIN = 1.05


class CostModel:
    """Models a step of n sequences and m drafts as (n + m * cost) / n times as long as a plain one.

    A plain step is one in which every sequence decodes a single token.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._was_plain = False
        self._plain: dict[tuple[int, int], tuple[float, int]] = {}
        self._costs: dict[tuple[Source, int, int], tuple[float, int]] = {}
        self.prefill_token_seconds = 0.0
        """How long the draft model takes to prefill one token, or 0 until that has been timed."""

    def plain_seconds(self, batch: int, depth_tokens: int) -> float | None:
        """Returns how long a plain step of this size takes, or None when it is time to measure one."""
        seconds, measured_at = self._plain.get((batch, depth_tokens.bit_length()), (None, 0))
        return seconds if self._steps - measured_at <= _STALE_STEPS else None

    def worth_verifying(self, source: Source, chances: Sequence[Sequence[float]], most: int) -> list[int]:
        """Returns how many of each sequence's drafts give the most tokens a second.

        `chances` has a falling row for each sequence: the chance that each of its drafts is accepted.
        """
        batch = len(chances)
        ranked = sorted(((chance, row) for row, each in enumerate(chances) for chance in each), reverse=True)
        expected, best_gain, best_count = float(batch), _LEAST_GAIN, 0
        for count, (chance, _) in enumerate(ranked[:most], 1):
            expected += chance
            if (gain := self.gain(source, batch, count, expected)) > best_gain:
                best_gain, best_count = gain, count
        counts = [0] * batch
        for _, row in ranked[:best_count]:
            counts[row] += 1
        return counts

    def gain(self, source: Source, batch: int, drafts: int, expected_tokens: float) -> float:
        """Returns the tokens a second of a step with these drafts, over those of a plain step."""
        return expected_tokens / (batch + drafts * self._cost(source, batch, drafts))

    def note(self, step: Step, seconds: float) -> tuple[float | None, float]:
        """Learns from a finished step.

        Returns `plain_seconds` for its size, and the time that speculation added to it, in plain steps.
        """
        batch, depth_tokens = len(step.chunks), sum(chunk.start + 1 for chunk in step.chunks)
        is_plain = not step.speculates and all(chunk.count == 1 for chunk in step.chunks)
        # The first plain step after another kind could not overlap with it, so it is slower than the rest.
        if is_plain and self._was_plain:
            self._note_plain(batch, depth_tokens, seconds)
        self._was_plain = is_plain
        plain_seconds = self.plain_seconds(batch, depth_tokens)
        if not (plain_seconds and step.speculates):
            return plain_seconds, 0
        if drafts := sum(chunk.draft_count for chunk in step.chunks):
            source: Source = "model" if step.runs_drafter else "ngram"
            # The smoothed cost is returned, so that a hiccup of the machine puts no sequence in debt.
            cost = self._note_drafts(source, batch, drafts, seconds / plain_seconds)
            return plain_seconds, cost * drafts / batch
        added_seconds = max(seconds - plain_seconds, 0)
        self._note_prefill(added_seconds / sum(chunk.count for chunk in step.draft_chunks))
        return plain_seconds, added_seconds / plain_seconds

    def _cost(self, source: Source, batch: int, drafts: int) -> float:
        first = min(_FIRST_COSTS[source] * batch**0.5, 0.6)
        cost, measured_at = self._costs.get((source, batch.bit_length(), drafts.bit_length()), (first, 0))
        return float(min(cost, first + (cost - first) * _FADING ** (self._steps - measured_at)))

    def _note_plain(self, batch: int, depth_tokens: int, seconds: float) -> None:
        self._steps += 1
        key = (batch, depth_tokens.bit_length())
        known, measured_at = self._plain.get(key, (seconds, 0))
        weight = _LEARNING_RATE if self._steps - measured_at < _STALE_STEPS else 2 * _LEARNING_RATE
        self._plain[key] = (known + weight * (min(seconds, _LARGEST_JUMP * known) - known), self._steps)

    def _note_drafts(self, source: Source, batch: int, drafts: int, slowdown: float) -> float:
        """Updates the cost of one draft, and returns it."""
        self._steps += 1
        seen = min(max((slowdown - 1) * batch / drafts, _LOWEST_COST), _HIGHEST_COST)
        cost = self._cost(source, batch, drafts)
        cost += _LEARNING_RATE * (seen - cost)
        self._costs[source, batch.bit_length(), drafts.bit_length()] = (cost, self._steps)
        return cost

    def _note_prefill(self, token_seconds: float) -> None:
        # Too high a figure would stop all prefill and never be corrected. So it falls at once, and rises
        # only halfway.
        known = self.prefill_token_seconds or token_seconds
        self.prefill_token_seconds = min(token_seconds, (known + token_seconds) / 2)
