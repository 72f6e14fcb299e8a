"""Applies the bans and biases of a model's generation config to logits, as transformers does."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import ModuleType

import numpy as np

from mlxserve.checkpoint.text.generation import TokenRules
from mlxserve.ops.base import Tensor

# It is finite, so that a grammar that leaves only banned tokens still gets the likeliest of them.
_BAN = -1e4


class RuleMasks:
    """Holds one model's rules, as vectors over the vocabulary that all its sequences share."""

    def __init__(self, xp: ModuleType, vocab_size: int, rules: TokenRules) -> None:
        self.rules = rules
        self._xp = xp
        self._vocab_size = vocab_size
        self._biases = _Table(self, rules.biases)
        self._bans = _Table(self, dict.fromkeys(rules.banned, _BAN))
        self._start_bans = self.vector(dict.fromkeys(rules.banned_at_start, _BAN))
        self.adjusts = rules != TokenRules()
        self.needs_history = bool(rules.no_repeat_ngram_size or self._biases.after or self._bans.after)
        """Whether a step must know the token before it, and so wait for the device."""

    def vector(self, values: Mapping[int, float]) -> Tensor | None:
        """Returns the values at their tokens and zeros elsewhere, or None if there are no values."""
        if not values:
            return None
        vector = np.zeros(self._vocab_size, np.float32)
        vector[list(values)] = list(values.values())
        return self._xp.array(vector)

    def add_biases(self, scores: Tensor, history: "array[int]") -> Tensor:
        return _added(scores, self._biases.vectors(history))

    def add_bans(self, scores: Tensor, history: "array[int]", prompt_tokens: int, sampled: int) -> Tensor:
        vectors = self._bans.vectors(history)
        if size := self.rules.no_repeat_ngram_size:
            vectors.append(self.vector(dict.fromkeys(_repeating_tokens(history, size), _BAN)))
        forced = self.rules.forced_bos_token if prompt_tokens == 1 else None
        if forced is not None and sampled == 0:
            vectors = [self.vector({forced: -_BAN})]
        elif sampled == (forced is not None):
            vectors.append(self._start_bans)
        return _added(scores, vectors)


class _Table:
    """Holds numbers to add to logits, each where a sequence of tokens would be completed."""

    def __init__(self, masks: RuleMasks, values: Mapping[tuple[int, ...], float]) -> None:
        self._masks = masks
        self.after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for tokens, value in values.items():
            self.after[tokens[:-1]][tokens[-1]] = value
        self._always = masks.vector(self.after.pop((), {}))
        self._lengths = sorted(set(map(len, self.after)))

    def vectors(self, history: "array[int]") -> list[Tensor | None]:
        endings = (tuple(history[-length:]) for length in self._lengths if length <= len(history))
        return [self._always, *(self._masks.vector(self.after.get(ending, {})) for ending in endings)]


def _added(scores: Tensor, vectors: Iterable[Tensor | None]) -> Tensor:
    return sum((vector for vector in vectors if vector is not None), scores)


def _repeating_tokens(history: "array[int]", size: int) -> list[int]:
    """Returns the tokens that would complete an n-gram that the history already has."""
    if len(history) < size:
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(np.array(history), size)
    ending = history[len(history) - size + 1 :]
    tokens: list[int] = ngrams[(ngrams[:, :-1] == ending).all(axis=1), -1].tolist()
    return tokens
