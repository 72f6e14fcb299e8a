"""Decides which guesses a step checks.

Each sequence has an account, in seconds. It earns a small share of the time that it runs, and whatever its
right guesses save. It pays for the delay that guesses cause, its neighbours' too. Nobody guesses while one
of the batch is in debt, which bounds the loss of every client whose text cannot be guessed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.sequence import Sequence
from mlxserve.core.spec_decode.cost_model import CostModel, Source
from mlxserve.core.spec_decode.ngram import NgramProposer
from mlxserve.core.step import Step, StepResult
from mlxserve.core.units import ceil_div

_MOST_GUESSES = 15
_MOST_MODEL_GUESSES = 7
_LEAST_CHANCE = 0.25
_INDEXED_PER_STEP = 256
_STAKE = 0.03
_OVERDRAFT_TOKENS = 1
# A draft model must read the prompt before it saves anything. It may borrow what it won for earlier requests.
_MOST_LOAN_TOKENS = 16
_FIRST_AGREEMENT, _LEARNING_RATE, _USUAL_LEARNING_RATE = 0.75, 0.08, 0.02
# A draft model's accuracy shows only by trying. A trial waits until it could pay for this many tokens.
_TRIAL_GUESSES, _TRIAL_TOKENS = 2, 2
# What the draft model reads in its first pass at no cost worth counting.
_FREE_READING_TOKENS = _MOST_GUESSES + 1
_FIRST_READING_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Proposal:
    """What to add to one sequence's chunk."""

    sequence: Sequence
    draft_count: int = 0
    tokens: tuple[int, ...] = ()
    """The guesses, unless the draft model is to make them."""
    reading: range = range(0)
    """The positions that the draft model reads."""


@dataclass
class _Account:
    agreement: float
    """How often the draft model is right."""
    lookup: NgramProposer | None = None
    seconds: float = 0
    reading_tokens: float = 0
    """What the draft model's reading has cost, in plain tokens."""
    plain_tokens: int = 0
    """Since the draft model was last tried."""


class Speculator:
    def __init__(self, limits: SchedulerConfig) -> None:
        self._limits = limits
        self._costs = CostModel()
        self._accounts: dict[int, _Account] = {}
        self._reading_seconds: float | None = None
        """For the draft model to read one token."""
        self._usual_agreement = _FIRST_AGREEMENT
        self._loan_tokens = _MOST_LOAN_TOKENS / 2
        self._was_plain = False

    def forget(self, sequence_id: int) -> None:
        if account := self._accounts.pop(sequence_id, None):
            self._change_loan(-account.reading_tokens)

    def drop_lookup(self, sequence_id: int) -> None:
        """For a sequence that goes back to the queue, as its index is four times the size of its tokens."""
        if account := self._accounts.get(sequence_id):
            account.lookup = None

    def propose(self, batch: list[Sequence], most_guesses: int) -> list[Proposal]:
        """For a step in which each of `batch` decodes one token."""
        token_seconds = self._costs.plain_seconds(len(batch), sum(len(each.tokens) for each in batch))
        if not token_seconds:
            return []
        wishes = self._from_lookup(batch, most_guesses, token_seconds) if self._limits.ngram_drafts else []
        if not wishes and self._limits.draft_model:
            return self._from_model(batch, most_guesses, token_seconds)
        return wishes

    def note(self, step: Step, result: StepResult, live: Mapping[int, Sequence]) -> None:
        chunks, batch = step.chunks, len(step.chunks)
        depth_tokens = sum(chunk.start + 1 for chunk in chunks)
        is_plain = not step.speculates and all(chunk.count == 1 for chunk in chunks)
        # The first plain step after another kind could not overlap with it, so it is slower than the rest.
        if is_plain and self._was_plain:
            self._costs.note_plain(batch, depth_tokens, result.seconds)
        self._was_plain = is_plain
        for chunk in chunks if step.draft_chunks else ():
            if chunk.draft_count and (sequence := live.get(chunk.sequence_id)):
                # The draft model has read all its guesses but the last.
                sequence.drafted += min(len(result.tokens[sequence.id]), chunk.draft_count) - 1
        for chunk in chunks:
            if chunk.sequence_id in live:
                self._account(chunk.sequence_id).seconds += _STAKE * result.seconds
        if step.speculates and (plain_seconds := self._costs.plain_seconds(batch, depth_tokens)):
            if any(chunk.draft_count for chunk in chunks):
                self._settle_guesses(step, result, plain_seconds)
            else:
                self._settle_reading(step, max(result.seconds - plain_seconds, 0), plain_seconds)

    def _account(self, sequence_id: int) -> _Account:
        if sequence_id not in self._accounts:
            self._accounts[sequence_id] = _Account(self._usual_agreement)
        return self._accounts[sequence_id]

    def _lowest_seconds(self, batch: list[Sequence]) -> float:
        return min(self._account(sequence.id).seconds for sequence in batch)

    def _from_lookup(self, batch: list[Sequence], most: int, token_seconds: float) -> list[Proposal]:
        offers, can_pay = [], self._lowest_seconds(batch) >= -_OVERDRAFT_TOKENS * token_seconds
        for sequence in batch:
            account = self._account(sequence.id)
            account.lookup = account.lookup or NgramProposer(sequence.tokens, len(batch))
            account.lookup.index_back(ceil_div(_INDEXED_PER_STEP, len(batch)))
            offers.append(account.lookup.guesses(can_pay * _room(sequence, _MOST_GUESSES), _LEAST_CHANCE))
        counts = self._costs.worth_checking("lookup", [chances for _, chances in offers], most)
        return [
            Proposal(sequence, count, tuple(tokens[:count]))
            for sequence, (tokens, _), count in zip(batch, offers, counts, strict=True)
            if count
        ]

    def _from_model(self, batch: list[Sequence], most: int, token_seconds: float) -> list[Proposal]:
        overdraft_seconds = (_OVERDRAFT_TOKENS + self._loan_tokens) * token_seconds
        spare_seconds = self._lowest_seconds(batch) + overdraft_seconds
        chances = []
        for sequence in batch:
            account, behind = self._account(sequence.id), len(sequence.tokens) - sequence.drafted
            # Until reading has been timed, the first piece of it is taken on trust.
            reading_seconds = max(behind - _FREE_READING_TOKENS, 0) * (self._reading_seconds or 0)
            room = _room(sequence, _MOST_MODEL_GUESSES) if reading_seconds <= spare_seconds else 0
            chances.append([account.agreement**ahead for ahead in range(1, room + 1)])
        counts = self._costs.worth_checking("model", chances, most)
        if not any(counts):
            counts = self._trial_counts(batch, chances, most, token_seconds)
        wishes = [
            Proposal(sequence, count, reading=range(sequence.drafted, len(sequence.tokens)))
            for sequence, count in zip(batch, counts, strict=True)
            if count
        ]
        for proposal in wishes:
            if len(proposal.reading) > _FREE_READING_TOKENS:
                # The last token is left for the pass that guesses.
                reading = proposal.reading[:-1]
                return [
                    Proposal(
                        proposal.sequence,
                        reading=reading if self._reading_seconds else reading[:_FIRST_READING_TOKENS],
                    )
                ]
        return wishes[: max(self._limits.max_step_tokens // _FREE_READING_TOKENS, 1)]

    def _trial_counts(
        self, batch: list[Sequence], chances: list[list[float]], most: int, token_seconds: float
    ) -> list[int]:
        """Spends what one sequence has earned by waiting, and no earlier winnings."""
        counts = [0] * len(batch)
        for row, sequence in enumerate(batch):
            account = self._account(sequence.id)
            account.plain_tokens += 1
            # A run of bad luck is forgotten, if the draft model does well on the whole.
            account.agreement += _LEARNING_RATE * max(self._usual_agreement - account.agreement, 0)
            stake_tokens = min(account.plain_tokens * _STAKE, account.seconds / token_seconds)
            if chances[row] and stake_tokens >= _TRIAL_TOKENS * len(batch):
                counts[row] = min(_TRIAL_GUESSES, len(chances[row]), most)
                break
        return counts

    def _settle_guesses(self, step: Step, result: StepResult, plain_seconds: float) -> None:
        source: Source = "model" if step.draft_chunks else "lookup"
        batch, guesses = len(step.chunks), sum(chunk.draft_count for chunk in step.chunks)
        # The smoothed cost, so that a hiccup of the machine is not put on one sequence's account.
        cost = self._costs.note_guesses(source, batch, guesses, result.seconds / plain_seconds)
        for chunk in step.chunks:
            if (account := self._accounts.get(chunk.sequence_id)) is None:
                continue
            right = len(result.tokens[chunk.sequence_id]) - 1
            won_tokens = right - cost * guesses / batch
            account.seconds += won_tokens * plain_seconds
            if source == "model" and chunk.draft_count:
                self._change_loan(won_tokens)
                account.plain_tokens = 0
                for is_right in [True] * right + [False] * (right < chunk.draft_count):
                    account.agreement += _LEARNING_RATE * (is_right - account.agreement)
                    self._usual_agreement += _USUAL_LEARNING_RATE * (is_right - self._usual_agreement)

    def _change_loan(self, tokens: float) -> None:
        self._loan_tokens = min(max(self._loan_tokens + tokens, 0), _MOST_LOAN_TOKENS)

    def _settle_reading(self, step: Step, seconds: float, token_seconds: float) -> None:
        (chunk,) = step.draft_chunks
        seen = seconds / chunk.count
        # Too high a figure stops reading, and so is not mended. Hence it is never above what was just seen.
        self._reading_seconds = min(seen, ((self._reading_seconds or seen) + seen) / 2)
        for delayed in step.chunks:
            if account := self._accounts.get(delayed.sequence_id):
                account.seconds -= seconds
                account.reading_tokens += seconds / token_seconds / len(step.chunks)


def _room(sequence: Sequence, most: int) -> int:
    return min(most, sequence.final_length - len(sequence.tokens) - 1)
