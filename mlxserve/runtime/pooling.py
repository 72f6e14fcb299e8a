"""Pools a prompt's final hidden states into one vector, a chunk at a time."""

from types import ModuleType

import numpy as np

from mlxserve.checkpoint.embedding import Pooling
from mlxserve.ops.base import Tensor


class PooledStates:
    """A weighted sum over the positions of one prompt."""

    def __init__(self, xp: ModuleType, pooling: Pooling, prompt_tokens: int) -> None:
        self._xp = xp
        positions = np.arange(1, prompt_tokens + 1, dtype=np.float64)
        self._weights = {
            "lasttoken": positions == prompt_tokens,
            "cls": positions == 1,
            "mean": np.full(prompt_tokens, 1 / prompt_tokens),
            "mean_sqrt_len_tokens": np.full(prompt_tokens, prompt_tokens**-0.5),
            "weightedmean": positions / positions.sum(),
        }[pooling].astype(np.float32)
        self.total: Tensor = 0.0

    def positions_within(self, start: int, count: int) -> list[int]:
        """Returns those of a chunk's positions that have a weight."""
        positions: list[int] = (start + np.flatnonzero(self._weights[start : start + count])).tolist()
        return positions

    def add(self, positions: list[int], states: Tensor) -> None:
        weights = self._xp.array(self._weights[positions, None])
        self.total = self.total + (states.astype(self._xp.float32) * weights).sum(axis=0)
