"""Decides which draft tokens a step verifies.

Each sequence has a credit, counted in tokens: one token is the time of one plain decode step. The sequence
earns 3% of the time that it runs, and a token for each of its drafts that is accepted. It pays for all the
time that speculation adds to its steps, even on behalf of other sequences. Nobody drafts while a sequence of
the batch is in debt, which bounds the loss of a client whose text cannot be predicted.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.sequence import Sequence
from mlxserve.core.spec_decode.cost_model import CostModel
from mlxserve.core.spec_decode.proposers import Proposal, proposers_for
from mlxserve.core.step import Step, StepResult

_EARNED_SHARE = 0.03
_ALLOWED_DEBT_TOKENS = 1
# A draft model saves nothing until it has prefilled the prompt, and any model may begin with a few wrong
# drafts. To pay for that, a sequence starts with the credit that the last one left, so a model that loses
# time soon stops being tried.
_FIRST_OPENING_TOKENS, _MOST_OPENING_TOKENS = 8, 16


@dataclass(slots=True)
class _Credit:
    """Holds what one sequence may still spend on speculation."""

    tokens: float
    uncredited_seconds: float = 0
    """Time that it has run, which can be counted in tokens only once a plain step has been timed."""


class Speculator:
    """Takes the drafts of the proposer that promises most, and learns from each step's result."""

    def __init__(self, limits: SchedulerConfig) -> None:
        self._costs = CostModel()
        self._proposers = proposers_for(limits, self._costs)
        self._credits: dict[int, _Credit] = {}
        self._has_model = limits.draft_model or limits.mtp
        self._opening_tokens: float = _FIRST_OPENING_TOKENS if self._has_model else 0

    def forget(self, sequence_id: int) -> None:
        self.note_preempted(sequence_id)
        if (credit := self._credits.pop(sequence_id, None)) and self._has_model:
            self._opening_tokens = max(min(credit.tokens, _MOST_OPENING_TOKENS), -_ALLOWED_DEBT_TOKENS)

    def note_preempted(self, sequence_id: int) -> None:
        for proposer in self._proposers:
            proposer.release(sequence_id)

    def propose(self, batch: list[Sequence], most_drafts: int) -> list[Proposal]:
        """Returns what to add to a step in which every sequence of `batch` decodes one token."""
        plain_seconds = self._costs.plain_seconds(len(batch), sum(len(each.tokens) for each in batch))
        if not plain_seconds:
            return []
        spare_tokens = min(self._credit(each.id).tokens for each in batch) + _ALLOWED_DEBT_TOKENS
        if spare_tokens < 0:
            most_drafts = 0
        offers = [each.propose(batch, most_drafts, spare_tokens * plain_seconds) for each in self._proposers]
        return max(offers, key=lambda offer: offer.gain if offer.proposals else 0).proposals

    def note(self, step: Step, result: StepResult, live: Mapping[int, Sequence]) -> None:
        """Settles the credits for a finished step. `live` holds the sequences that have not ended, by id."""
        plain_seconds, added_tokens = self._costs.note(step, result.seconds)
        for chunk in step.chunks:
            if (sequence := live.get(chunk.sequence_id)) is None:
                continue
            accepted = len(result.tokens[sequence.id]) - 1 if chunk.draft_count else 0
            credit = self._credit(sequence.id)
            credit.uncredited_seconds += result.seconds
            if plain_seconds:
                earned_tokens = _EARNED_SHARE * credit.uncredited_seconds / plain_seconds
                credit.tokens += earned_tokens + accepted - added_tokens
                credit.uncredited_seconds = 0
            for proposer in self._proposers:
                proposer.note(sequence, chunk, accepted)

    def _credit(self, sequence_id: int) -> _Credit:
        if sequence_id not in self._credits:
            self._credits[sequence_id] = _Credit(self._opening_tokens)
        return self._credits[sequence_id]
