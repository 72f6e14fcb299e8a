"""What checking a guess costs on this machine, and so how many are worth checking."""

from collections.abc import Sequence
from typing import Literal

Source = Literal["lookup", "model"]

# In plain tokens, for a batch of one. They only have to be low enough to get tried.
_FIRST_COSTS: dict[Source, float] = {"lookup": 0.12, "model": 0.3}
_LOWEST_COST, _HIGHEST_COST = 0.02, 2.0
_LEARNING_RATE = 0.25
# A high cost fades with every step, so that one bad moment does not rule a size out for good.
_FADING = 0.999
# Plain steps are the yardstick, and drift with depth and load.
_STALE_STEPS = 64
_LARGEST_JUMP = 1.5
_LEAST_GAIN = 1.05


class CostModel:
    """A step of n sequences with m guesses takes (n + m * cost) / n times as long as a plain one."""

    def __init__(self) -> None:
        self._steps = 0
        self._plain: dict[tuple[int, int], tuple[float, int]] = {}
        self._costs: dict[tuple[Source, int, int], tuple[float, int]] = {}

    def plain_seconds(self, batch: int, depth_tokens: int) -> float | None:
        """None when it is time to measure a plain step."""
        seconds, measured_at = self._plain.get((batch, depth_tokens.bit_length()), (None, 0))
        return seconds if self._steps - measured_at <= _STALE_STEPS else None

    def cost(self, source: Source, batch: int, guesses: int) -> float:
        first = min(_FIRST_COSTS[source] * batch**0.5, 0.6)
        cost, measured_at = self._costs.get((source, batch.bit_length(), guesses.bit_length()), (first, 0))
        return float(min(cost, first + (cost - first) * _FADING ** (self._steps - measured_at)))

    def worth_checking(self, source: Source, chances: Sequence[Sequence[float]], most: int) -> list[int]:
        """How many of each sequence's guesses give the most tokens a second. Each row of chances falls."""
        batch = len(chances)
        ranked = sorted(((chance, row) for row, each in enumerate(chances) for chance in each), reverse=True)
        expected, best_gain, best_count = float(batch), _LEAST_GAIN, 0
        for count, (chance, _) in enumerate(ranked[:most], 1):
            expected += chance
            if (gain := expected / (batch + count * self.cost(source, batch, count))) > best_gain:
                best_gain, best_count = gain, count
        counts = [0] * batch
        for _, row in ranked[:best_count]:
            counts[row] += 1
        return counts

    def note_plain(self, batch: int, depth_tokens: int, seconds: float) -> None:
        self._steps += 1
        key = (batch, depth_tokens.bit_length())
        known, measured_at = self._plain.get(key, (seconds, 0))
        weight = _LEARNING_RATE if self._steps - measured_at < _STALE_STEPS else 2 * _LEARNING_RATE
        self._plain[key] = (known + weight * (min(seconds, _LARGEST_JUMP * known) - known), self._steps)

    def note_guesses(self, source: Source, batch: int, guesses: int, slowdown: float) -> float:
        """Returns the cost as it now stands."""
        self._steps += 1
        seen = min(max((slowdown - 1) * batch / guesses, _LOWEST_COST), _HIGHEST_COST)
        cost = self.cost(source, batch, guesses)
        cost += _LEARNING_RATE * (seen - cost)
        self._costs[source, batch.bit_length(), guesses.bit_length()] = (cost, self._steps)
        return cost
