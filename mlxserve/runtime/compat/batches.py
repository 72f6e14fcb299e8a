"""Holds the caches of running sequences, and decides which of them decode as one batch.

A batch pads its rows to the longest, and a join or a leave copies it. Copies go a layer at a time, so their
peak is one layer more.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import mlx.core as mx

from mlxserve.runtime.compat.layout import leaves


class Batch:
    """Holds one sequence with caches of its own, or several with batched ones."""

    def __init__(self, sequence_id: int, length: int, caches: list[Any]) -> None:
        self.lengths = {sequence_id: length}
        """The tokens that each sequence has computed, in the order of the rows."""
        self.caches = caches

    @property
    def has_several_rows(self) -> bool:
        return len(self.lengths) > 1

    def row(self, sequence_id: int) -> int:
        return list(self.lengths).index(sequence_id)

    def advance(self, tokens: int) -> None:
        self.lengths = {sequence_id: length + tokens for sequence_id, length in self.lengths.items()}

    def split_off(self, sequence_id: int) -> "Batch":
        row = self.row(sequence_id)
        lone = Batch(sequence_id, self.lengths.pop(sequence_id), [])
        kept = [each for each in range(len(self.lengths) + 1) if each != row]
        for index, cache in enumerate(self.caches):
            lone.caches.append(cache.extract(row))
            if self.has_several_rows:
                cache.filter(kept)
            else:
                self.caches[index] = cache.extract(*kept)
            del cache
            mx.eval(states([lone.caches[index], self.caches[index]]))
        return lone

    def merge_in(self, others: Sequence["Batch"]) -> None:
        """Moves the sequences of other batches into this one. Those batches are of no use afterwards."""
        batched = [each for each in (self, *others) if each.has_several_rows]
        lone = [each for each in (self, *others) if not each.has_several_rows]
        for index in range(len(self.caches)):
            parts = [each.caches[index] for each in batched]
            if lone:
                parts.append(lone[0].caches[index].merge([each.caches[index] for each in lone]))
            while len(parts) > 1:
                parts[0].extend(parts.pop(1))
            for each in others:
                each.caches[index] = None
            self.caches[index] = parts[0]
            mx.eval(states(parts))
        self.lengths = {id_: length for each in (*batched, *lone) for id_, length in each.lengths.items()}


def states(caches: Sequence[Any]) -> list[Any]:
    """Returns the arrays to evaluate, so that no graph grows from step to step."""
    return [leaf.state for leaf in leaves(caches)]


def padding_tokens(batches: Collection[Batch]) -> int:
    """Returns the padding that these batches would have if they were one."""
    lengths = [length for batch in batches for length in batch.lengths.values()]
    return max(lengths) * len(lengths) - sum(lengths)


def plan_joins(batches: Collection[Batch], allowed_tokens: float, worth_tokens: float) -> list[list[Batch]]:
    """Joins neighbours in length, cheapest first, while all padding stays within `allowed_tokens`.

    A join saves one reading of the weights in each step, which is worth `worth_tokens` of padding.
    """
    groups = [[batch] for batch in sorted(batches, key=lambda batch: max(batch.lengths.values()))]
    allowed_tokens -= sum(map(padding_tokens, groups))
    while len(groups) > 1:
        costs = [_join_cost(shorter, longer) for shorter, longer in pairwise(groups)]
        if (cost := min(costs)) > min(allowed_tokens, worth_tokens):
            break
        allowed_tokens -= cost
        index = costs.index(cost)
        groups[index] += groups.pop(index + 1)
    return groups


def _join_cost(shorter: list[Batch], longer: list[Batch]) -> int:
    gap = max(longer[-1].lengths.values()) - max(shorter[-1].lengths.values())
    return gap * sum(len(batch.lengths) for batch in shorter)
