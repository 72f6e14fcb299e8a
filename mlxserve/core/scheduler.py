"""Continuous batching over a paged KV pool.

Sequences are served in order of arrival, and the youngest gives up its pages when they run out. The
oldest therefore always advances, so any request that fits the pool alone finishes.
"""

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

from mlxserve.core.pages import PagePool
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.sequence import Sequence
from mlxserve.core.status import EngineStats
from mlxserve.core.step import Chunk, Start, Step, StepResult
from mlxserve.core.units import ceil_div

Event = tuple[int, Output | Failure]


@dataclass(frozen=True)
class Limits:
    page_tokens: int
    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    max_step_scored: int = 64
    """Prompt logprobs need a row of logits for each position, which is far larger than its activations."""
    max_chunk_pairs: int = 2**25
    """Bounds chunk length times context, because macOS kills GPU work that runs for seconds on end."""
    prefix_caching: bool = True


@dataclass
class _Draft:
    """A step being filled."""

    tokens_left: int
    scored_left: int
    chunks: list[Chunk]
    started: list[Start]


class Scheduler:
    def __init__(self, limits: Limits, pool: PagePool) -> None:
        if limits.max_model_len > pool.capacity_pages * limits.page_tokens:
            raise ValueError("the pool cannot hold one sequence of max_model_len")
        self._limits = limits
        self._pool = pool
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._ended: list[int] = []
        self._totals: Counter[str] = Counter()
        self.admissible_tokens = limits.max_model_len
        """The longest that a sequence which begins now may become. A longer prompt waits."""

    @property
    def sequences(self) -> Collection[Sequence]:
        """Oldest first."""
        return self._sequences.values()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, sequence_id: int, request: Request, arrived_at: float = 0) -> None:
        if not 0 < len(request.prompt) < self._limits.max_model_len or request.max_tokens < 1:
            raise ValueError(
                f"a prompt of {len(request.prompt)} tokens with max_tokens {request.max_tokens} "
                f"cannot run in a context of {self._limits.max_model_len}"
            )
        sequence = Sequence(sequence_id, request, self._limits.max_model_len, arrived_at)
        self._sequences[sequence_id] = sequence
        self._waiting.append(sequence)

    def remove(self, sequence_id: int) -> None:
        """Finish or cancel a sequence. What it has computed stays in the prefix cache."""
        sequence = self._sequences.pop(sequence_id, None)
        if sequence is None:
            return
        if sequence.pages:
            self._leave_batch(sequence)
        else:
            self._waiting.remove(sequence)

    def refuse(self, sequence_id: int, reason: str) -> Event:
        self.remove(sequence_id)
        return sequence_id, Failure(reason, can_retry=True)

    def shrink(self, pages: int) -> dict[int, int]:
        """Returns the pages that have moved."""
        while self._pool.used_pages > pages:
            self._preempt_youngest()
        moves = self._pool.shrink_to(pages)
        for sequence in self._running:
            sequence.pages = [moves.get(page, page) for page in sequence.pages]
        return moves

    def schedule(self) -> Step | None:
        draft = _Draft(self._limits.max_step_tokens, self._limits.max_step_scored, [], [])
        preemptions_before = self._totals["preemptions_total"]
        # Preemption shortens the list from its end, which the loop has not reached.
        for sequence in self._running:
            if sequence.gap and draft.tokens_left and self._make_room(sequence):
                self._advance(sequence, draft)
        # A sequence that was just preempted may have a token in flight, and there is no room anyway.
        if self._totals["preemptions_total"] == preemptions_before:
            self._admit(draft)
        if not draft.chunks:
            return None
        ended, self._ended = tuple(self._ended), []
        return Step(self._pool.allocated_pages, ended, tuple(draft.started), tuple(draft.chunks))

    def update(self, result: StepResult) -> list[Event]:
        """Take in a step's result. Sequences that have ended since its launch are passed over."""
        self._totals["steps_total"] += 1
        events: list[Event] = []
        for sequence_id, message in result.failures.items():
            if sequence_id in self._sequences:
                self.remove(sequence_id)
                events.append((sequence_id, Failure(message)))
        for sequence_id, logprobs in result.prompt_logprobs.items():
            if sequence := self._sequences.get(sequence_id):
                sequence.prompt_logprobs += logprobs
        for sequence_id, token in result.tokens.items():
            if sequence := self._sequences.get(sequence_id):
                events.append((sequence_id, self._accept(sequence, token, result)))
        return events

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_allocated_tokens=self._pool.allocated_pages * self._limits.page_tokens,
            kv_used_tokens=self._pool.used_pages * self._limits.page_tokens,
            **self._totals,
        )

    def _make_room(self, sequence: Sequence) -> bool:
        """Get a page for the next position if it needs one. False if `sequence` itself had to go."""
        if sequence.computed < len(sequence.pages) * self._limits.page_tokens:
            return True
        while (pages := self._pool.acquire((), 1)) is None:
            if self._preempt_youngest() is sequence:
                return False
        sequence.pages += pages
        return True

    def _preempt_youngest(self) -> Sequence:
        youngest = self._running[-1]
        self._leave_batch(youngest)
        self._waiting.appendleft(youngest)
        self._totals["preemptions_total"] += 1
        return youngest

    def _admit(self, draft: _Draft) -> None:
        page_tokens = self._limits.page_tokens
        while self._waiting and draft.tokens_left and len(self._running) < self._limits.max_num_seqs:
            sequence = self._waiting[0]
            is_too_long = not sequence.has_begun and len(sequence.tokens) >= self.admissible_tokens
            if is_too_long or (sequence.unscored and not draft.scored_left):
                return
            # Taking the whole prompt's pages now means that no prefill starts which cannot end.
            shared = self._cached_prefix(sequence)
            pages = self._pool.acquire(shared, ceil_div(len(sequence.tokens), page_tokens) - len(shared))
            if pages is None:
                return
            self._running.append(self._waiting.popleft())
            sequence.pages, sequence.announced_pages, sequence.published_pages = pages, 0, len(shared)
            sequence.computed = len(shared) * page_tokens
            prompt_tokens = len(sequence.request.prompt)
            if not sequence.has_begun:
                sequence.final_length = min(sequence.final_length, self.admissible_tokens)
                sequence.cached_tokens = sequence.computed
                self._totals.update(prompt_tokens_total=prompt_tokens, cached_tokens_total=sequence.computed)
            draft.started.append(Start(sequence.id, sequence.request, tuple(sequence.tokens[prompt_tokens:])))
            self._advance(sequence, draft)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        pages = []
        for index in range(sequence.reusable_tokens // self._limits.page_tokens):
            if (page := self._pool.find(sequence.key(index, self._limits.page_tokens))) is None:
                break
            pages.append(page)
        return pages

    def _advance(self, sequence: Sequence, draft: _Draft) -> None:
        start, gap = sequence.computed, sequence.gap
        # The largest count for which count * (start + count) is within the bound.
        by_depth = (math.isqrt(start * start + 4 * self._limits.max_chunk_pairs) - start) // 2
        count = min(gap, draft.tokens_left, max(by_depth, 1))
        if len(sequence.unscored) > draft.scored_left:
            count = min(count, sequence.unscored.start + draft.scored_left - start)
        if not count:
            return
        scored = sequence.unscored[: max(0, start + count - sequence.unscored.start)]
        draft.chunks.append(
            Chunk(
                sequence_id=sequence.id,
                start=start,
                count=count,
                tokens=tuple(sequence.tokens[start : start + count]) or None,
                new_pages=tuple(sequence.pages[sequence.announced_pages :]),
                samples=count == gap,
                scored=scored,
            )
        )
        draft.tokens_left -= count
        draft.scored_left -= len(scored)
        if gap > 1 or start < len(sequence.request.prompt):
            self._totals["prefill_tokens_total"] += count
        sequence.computed += count
        sequence.samples_in_flight += count == gap
        sequence.announced_pages = len(sequence.pages)
        sequence.unscored = sequence.unscored[len(scored) :]
        self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        """Pages are findable once scheduled, so that copies of a prompt in one step share them."""
        if not self._limits.prefix_caching:
            return
        full_pages = min(sequence.computed, len(sequence.tokens)) // self._limits.page_tokens
        for index in range(sequence.published_pages, full_pages):
            self._pool.publish(sequence.pages[index], sequence.key(index, self._limits.page_tokens))
        sequence.published_pages = full_pages

    def _accept(self, sequence: Sequence, token: int, result: StepResult) -> Output:
        self._totals["generated_tokens_total"] += 1
        prompt_logprobs, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), []
        finish_reason = sequence.append(token)
        if finish_reason:
            self.remove(sequence.id)
        logprob = result.logprobs.get(sequence.id)
        return Output(token, finish_reason, logprob, sequence.cached_tokens or 0, prompt_logprobs)

    def _leave_batch(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self._pool.release(sequence.pages)
        sequence.pages = []
        self._running.remove(sequence)
        self._ended.append(sequence.id)
