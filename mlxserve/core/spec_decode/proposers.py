"""Proposes the drafts of a step, from n-grams, a draft model or an MTP head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.sequence import Sequence
from mlxserve.core.spec_decode.cost_model import CostModel, Source
from mlxserve.core.spec_decode.ngram import NgramIndex
from mlxserve.core.step import Chunk
from mlxserve.core.units import ceil_div

_MOST_NGRAM_DRAFTS, _MOST_MODEL_DRAFTS = 15, 7
_LEAST_NGRAM_CHANCE = 0.25
_INDEXED_TOKENS_PER_STEP = 256
_GUESSED_ACCEPTANCE = 0.8
# The draft model's first pass of a step takes in this many tokens at no cost worth counting.
_FREE_PREFILL_TOKENS = _MOST_NGRAM_DRAFTS + 1
_UNTIMED_PREFILL_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Proposal:
    """A proposal names the drafts, or the draft model's prefill, to add to one sequence's decode."""

    sequence: Sequence
    draft_count: int = 0
    tokens: tuple[int, ...] = ()
    """The drafts, unless the runner is to make them."""
    prefill: range = range(0)
    """The positions that the draft model must compute first."""


class Offer(NamedTuple):
    """Holds one proposer's proposals for a step, and the speed-up that it expects of them."""

    proposals: list[Proposal]
    gain: float = 1


class Proposer(Protocol):
    """Decides how many drafts of one source each sequence should get."""

    def propose(self, batch: list[Sequence], most_drafts: int, spare_seconds: float) -> Offer:
        """Returns what to add to a step in which every sequence of `batch` decodes one token."""

    def note(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        """Learns from one chunk of a finished step, whoever made its drafts."""

    def release(self, sequence_id: int) -> None:
        """Forgets a sequence that has left the batch."""


def proposers_for(limits: SchedulerConfig, costs: CostModel) -> list[Proposer]:
    proposers: list[Proposer] = [NgramProposer(costs)] if limits.ngram_drafts else []
    if limits.draft_model:
        proposers.append(DraftModelProposer(costs, limits))
    if limits.mtp:
        proposers.append(MtpProposer(costs))
    return proposers


class NgramProposer:
    """Drafts what followed a sequence's last few tokens the last time that it had them."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._indexes: dict[int, NgramIndex] = {}

    def propose(self, batch: list[Sequence], most_drafts: int, spare_seconds: float) -> Offer:
        """Keeps every index up to date even when `most_drafts` is 0, so that no later step has to."""
        found = []
        for sequence in batch:
            if (index := self._indexes.get(sequence.id)) is None:
                index = self._indexes[sequence.id] = NgramIndex(sequence.tokens, len(batch))
            index.index_back(ceil_div(_INDEXED_TOKENS_PER_STEP, len(batch)))
            room = _draft_room(sequence, min(_MOST_NGRAM_DRAFTS, most_drafts))
            found.append(index.propose(room, _LEAST_NGRAM_CHANCE))
        counts, gain = _best_counts(self._costs, "ngram", [chances for _, chances in found], most_drafts)
        drafts = zip(batch, found, counts, strict=True)
        return Offer([Proposal(each, n, tuple(tokens[:n])) for each, (tokens, _), n in drafts if n], gain)

    def note(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        """Does nothing, since an index learns from the tokens themselves."""

    def release(self, sequence_id: int) -> None:
        self._indexes.pop(sequence_id, None)


@dataclass(slots=True)
class _Record:
    """Counts a model's drafts. It fades with every step, drafted or not, so a wrong model is tried again."""

    fading: float
    guess_drafts: float
    """A guess of the acceptance rate weighs as much as this many drafts."""
    accepted: float = 0
    judged: float = 0
    """Drafts after a rejected one say nothing, and are not counted."""

    def next_acceptance(self, guess: float) -> float:
        self.accepted, self.judged = self.fading * self.accepted, self.fading * self.judged
        return (self.accepted + guess * self.guess_drafts) / (self.judged + self.guess_drafts)


class _ModelProposer(ABC):
    """Asks the runner for drafts, as many as the acceptance rate so far makes worthwhile."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._records = (_Record(fading=0.999, guess_drafts=8), _Record(fading=0.98, guess_drafts=3))
        """The long record, of the model, is the guess for the short one, of the text at hand."""

    @abstractmethod
    def _ready(self, batch: list[Sequence], spare_seconds: float) -> set[Sequence]:
        """Returns the sequences for which the runner can draft."""

    def propose(self, batch: list[Sequence], most_drafts: int, spare_seconds: float) -> Offer:
        acceptance = _GUESSED_ACCEPTANCE
        for record in self._records:
            acceptance = record.next_acceptance(acceptance)
        chances = [acceptance**ahead for ahead in range(1, _MOST_MODEL_DRAFTS + 1)]
        ready = self._ready(batch, spare_seconds)
        rows = [chances[: _draft_room(each, len(chances))] if each in ready else [] for each in batch]
        counts, gain = _best_counts(self._costs, "model", rows, most_drafts)
        return Offer([Proposal(each, n) for each, n in zip(batch, counts, strict=True) if n], gain)

    def note(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        for record in self._records if chunk.lacks_drafts else ():
            record.accepted += accepted
            record.judged += min(accepted + 1, chunk.draft_count)


class MtpProposer(_ModelProposer):
    """Drafts with the model's own MTP head, which goes on from the hidden state of the last sample."""

    def __init__(self, costs: CostModel) -> None:
        super().__init__(costs)
        self._sampled: set[int] = set()

    def _ready(self, batch: list[Sequence], spare_seconds: float) -> set[Sequence]:
        return {sequence for sequence in batch if sequence.id in self._sampled}

    def note(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        super().note(sequence, chunk, accepted)
        if chunk.samples and sequence.pages:  # one that was preempted meanwhile has lost that state
            self._sampled.add(sequence.id)

    def release(self, sequence_id: int) -> None:
        self._sampled.discard(sequence_id)


class DraftModelProposer(_ModelProposer):
    """Drafts with a small model, which must first prefill all that it has not seen of a sequence."""

    def __init__(self, costs: CostModel, limits: SchedulerConfig) -> None:
        super().__init__(costs)
        self._limits = limits

    def _ready(self, batch: list[Sequence], spare_seconds: float) -> set[Sequence]:
        """Returns the sequences that the draft model can prefill in the spare time, cheapest first."""
        backlogs = {each: max(len(each.tokens) - each.drafted - _FREE_PREFILL_TOKENS, 0) for each in batch}
        affordable = set()
        for sequence in sorted(batch, key=backlogs.__getitem__):
            spare_seconds -= backlogs[sequence] * self._costs.prefill_token_seconds
            if spare_seconds >= 0:
                affordable.add(sequence)
        return affordable

    def propose(self, batch: list[Sequence], most_drafts: int, spare_seconds: float) -> Offer:
        """Proposes drafts, or else the prefill that the draft model needs before it can make them."""
        wanted, gain = super().propose(batch, most_drafts, spare_seconds)
        proposals = []
        for each in wanted:
            prefill = range(each.sequence.drafted, len(each.sequence.tokens))
            if len(prefill) > _FREE_PREFILL_TOKENS:
                prefill = prefill[:-1]  # the last token is left for the pass that drafts
                if not self._costs.prefill_token_seconds:
                    prefill = prefill[:_UNTIMED_PREFILL_TOKENS]
                return Offer([Proposal(each.sequence, prefill=prefill)])
            proposals.append(Proposal(each.sequence, each.draft_count, prefill=prefill))
        return Offer(proposals[: max(self._limits.max_step_tokens // _FREE_PREFILL_TOKENS, 1)], gain)

    def release(self, sequence_id: int) -> None:
        """Does nothing, since the sequence itself records how far the draft model has come."""


def _best_counts(
    costs: CostModel, source: Source, chances: list[list[float]], most: int
) -> tuple[list[int], float]:
    """Returns how many of each sequence's drafts to verify, and the speed-up that is expected."""
    counts = costs.worth_verifying(source, chances, most)
    expected_tokens = sum(1 + sum(row[:count]) for row, count in zip(chances, counts, strict=True))
    return counts, costs.gain(source, len(counts), sum(counts), expected_tokens)


def _draft_room(sequence: Sequence, most: int) -> int:
    """Returns how many drafts fit before the sequence's last token and its next snapshot, up to `most`."""
    end = min([sequence.final_length - 1, *sequence.snapshots_due[-1:]])
    return max(min(most, end - len(sequence.tokens)), 0)
