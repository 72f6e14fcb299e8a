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
from mlxserve.core.spec_decode.ngram import NgramProposer
from mlxserve.core.step import Step, StepResult
from mlxserve.core.units import ceil_div

_MOST_NGRAM_DRAFTS, _MOST_MODEL_DRAFTS = 15, 7
_LEAST_NGRAM_CHANCE = 0.25
_INDEXED_TOKENS_PER_STEP = 256
_EARNED_SHARE = 0.03
_ALLOWED_DEBT_TOKENS = 1
# A draft model saves nothing until it has prefilled the prompt. To pay for that, a sequence starts with the
# credit that the last one left, so a draft model that loses time soon stops being prefilled.
_FIRST_OPENING_TOKENS, _MOST_OPENING_TOKENS = 8, 16
# A draft model's acceptance rate shows only when it is used. So a low one drifts back up, to be tried again.
_FIRST_ACCEPTANCE, _LEARNING_RATE, _RECOVERY_RATE = 0.75, 0.08, 0.002
# The draft model's first pass of a step takes in this many tokens at no cost worth counting.
_FREE_PREFILL_TOKENS = _MOST_NGRAM_DRAFTS + 1
_UNTIMED_PREFILL_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Proposal:
    """A proposal names the drafts, or the draft model's prefill, to add to one sequence's decode."""

    sequence: Sequence
    draft_count: int = 0
    tokens: tuple[int, ...] = ()
    """The drafts, unless the draft model is to make them."""
    prefill: range = range(0)
    """The positions that the draft model must compute first."""


@dataclass(slots=True)
class _SequenceState:
    """Holds what the speculator knows about one sequence."""

    credit_tokens: float
    uncredited_seconds: float = 0
    """Time that it has run, which can be counted in tokens only once a plain step has been timed."""
    ngrams: NgramProposer | None = None


class Speculator:
    """Proposes drafts from n-grams or else from the draft model, and learns from each step's result."""

    def __init__(self, limits: SchedulerConfig) -> None:
        self._limits = limits
        self._costs = CostModel()
        self._states: dict[int, _SequenceState] = {}
        self._opening_tokens: float = _FIRST_OPENING_TOKENS if limits.draft_model else 0
        self._acceptance = _FIRST_ACCEPTANCE
        """The chance that the draft model's next token is accepted."""

    def forget(self, sequence_id: int) -> None:
        if (state := self._states.pop(sequence_id, None)) and self._limits.draft_model:
            self._opening_tokens = min(state.credit_tokens, _MOST_OPENING_TOKENS)
            self._opening_tokens = max(self._opening_tokens, -_ALLOWED_DEBT_TOKENS)

    def drop_ngram_index(self, sequence_id: int) -> None:
        """Frees the index of a preempted sequence, as it is four times the size of the sequence's tokens."""
        if state := self._states.get(sequence_id):
            state.ngrams = None

    def propose(self, batch: list[Sequence], most_drafts: int) -> list[Proposal]:
        """Returns what to add to a step in which every sequence of `batch` decodes one token."""
        plain_seconds = self._costs.plain_seconds(len(batch), sum(len(each.tokens) for each in batch))
        if not plain_seconds:
            return []
        spare_tokens = min(self._state(each.id).credit_tokens for each in batch) + _ALLOWED_DEBT_TOKENS
        if spare_tokens < 0:
            most_drafts = 0
        proposals = self._from_ngrams(batch, most_drafts) if self._limits.ngram_drafts else []
        if not proposals and self._limits.draft_model:
            return self._from_model(batch, most_drafts, spare_tokens * plain_seconds)
        return proposals

    def note(self, step: Step, result: StepResult, live: Mapping[int, Sequence]) -> None:
        """Settles the credits for a finished step. `live` holds the sequences that have not ended, by id."""
        plain_seconds, added_tokens = self._costs.note(step, result.seconds)
        self._acceptance += _RECOVERY_RATE * max(_FIRST_ACCEPTANCE - self._acceptance, 0)
        for chunk in step.chunks:
            if (sequence := live.get(chunk.sequence_id)) is None:
                continue
            accepted = len(result.tokens[sequence.id]) - 1 if chunk.draft_count else 0
            state = self._state(sequence.id)
            state.uncredited_seconds += result.seconds
            if plain_seconds:
                earned_tokens = _EARNED_SHARE * state.uncredited_seconds / plain_seconds
                state.credit_tokens += earned_tokens + accepted - added_tokens
                state.uncredited_seconds = 0
            if chunk.draft_count and step.draft_chunks:
                # The draft model has computed the KV of all its drafts but the last.
                sequence.drafted += min(accepted, chunk.draft_count - 1)
                self._note_acceptance(accepted, chunk.draft_count)

    def _state(self, sequence_id: int) -> _SequenceState:
        if sequence_id not in self._states:
            self._states[sequence_id] = _SequenceState(self._opening_tokens)
        return self._states[sequence_id]

    def _note_acceptance(self, accepted: int, draft_count: int) -> None:
        for _ in range(accepted):
            self._acceptance += _LEARNING_RATE * (1 - self._acceptance)
        if accepted < draft_count:  # the drafts after the rejected one say nothing
            self._acceptance -= _LEARNING_RATE * self._acceptance

    def _from_ngrams(self, batch: list[Sequence], most_drafts: int) -> list[Proposal]:
        """Keeps every index up to date even when `most_drafts` is 0, so that no later step has to."""
        offers = []
        for sequence in batch:
            state = self._state(sequence.id)
            state.ngrams = state.ngrams or NgramProposer(sequence.tokens, len(batch))
            state.ngrams.index_back(ceil_div(_INDEXED_TOKENS_PER_STEP, len(batch)))
            room = _draft_room(sequence, min(_MOST_NGRAM_DRAFTS, most_drafts))
            offers.append(state.ngrams.propose(room, _LEAST_NGRAM_CHANCE))
        counts = self._costs.worth_verifying("ngram", [chances for _, chances in offers], most_drafts)
        return [
            Proposal(sequence, count, tuple(tokens[:count]))
            for sequence, (tokens, _), count in zip(batch, offers, counts, strict=True)
            if count
        ]

    def _from_model(self, batch: list[Sequence], most_drafts: int, spare_seconds: float) -> list[Proposal]:
        """Proposes drafts, or else the prefill that the draft model needs before it can make them."""
        chances = [self._acceptance**ahead for ahead in range(1, _MOST_MODEL_DRAFTS + 1)]
        affordable = self._affordable(batch, spare_seconds)
        rows = [chances[: _draft_room(each, len(chances))] if each in affordable else [] for each in batch]
        counts = self._costs.worth_verifying("model", rows, most_drafts)
        proposals = [
            Proposal(sequence, count, prefill=range(sequence.drafted, len(sequence.tokens)))
            for sequence, count in zip(batch, counts, strict=True)
            if count
        ]
        for proposal in proposals:
            if len(proposal.prefill) > _FREE_PREFILL_TOKENS:
                prefill = proposal.prefill[:-1]  # the last token is left for the pass that drafts
                if not self._costs.prefill_token_seconds:
                    prefill = prefill[:_UNTIMED_PREFILL_TOKENS]
                return [Proposal(proposal.sequence, prefill=prefill)]
        return proposals[: max(self._limits.max_step_tokens // _FREE_PREFILL_TOKENS, 1)]

    def _affordable(self, batch: list[Sequence], spare_seconds: float) -> set[Sequence]:
        """Returns the sequences that the draft model can prefill in the spare time, cheapest first."""
        backlogs = {each: max(len(each.tokens) - each.drafted - _FREE_PREFILL_TOKENS, 0) for each in batch}
        affordable = set()
        for sequence in sorted(batch, key=backlogs.__getitem__):
            spare_seconds -= backlogs[sequence] * self._costs.prefill_token_seconds
            if spare_seconds >= 0:
                affordable.add(sequence)
        return affordable


def _draft_room(sequence: Sequence, most: int) -> int:
    """Returns how many drafts fit before the sequence's last token, up to `most`."""
    return min(most, sequence.final_length - len(sequence.tokens) - 1)
