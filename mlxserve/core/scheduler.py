"""Continuous batching over a paged KV pool.

Every step decodes first, and then reads prompts in order of arrival, though a much shorter one may pass.
The last sequence to be admitted gives up its pages when they run out. The first therefore always advances,
so any request that fits the pool alone finishes.
"""

import time
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from weakref import WeakValueDictionary

from mlxserve.core.disk.tier import DiskTier
from mlxserve.core.filling import Filling
from mlxserve.core.limits import Limits
from mlxserve.core.pace import Pace
from mlxserve.core.pages import PagePool
from mlxserve.core.request import Failure, Logprobs, Output, Request, packed
from mlxserve.core.reuse import Reuse
from mlxserve.core.sequence import Sequence
from mlxserve.core.speculation import Speculator, Wish
from mlxserve.core.status import EngineStats
from mlxserve.core.step import PageStore, Start, Step, StepResult
from mlxserve.core.units import ceil_div

Event = tuple[int, Output | Failure]

# The most of a step that short prompts take from the one whose turn it is.
_PASSING_SHARE = 0.75


class Scheduler:
    def __init__(
        self, limits: Limits, pool: PagePool, store: PageStore, tier: DiskTier | None = None
    ) -> None:
        if limits.max_model_len > pool.capacity_pages * limits.page_tokens:
            raise ValueError("the pool cannot hold one sequence of max_model_len")
        self._limits = limits
        self._pool = pool
        self._reuse = Reuse(limits, pool, store, tier)
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # in order of admission
        self._prompts: WeakValueDictionary[int, array[int]] = WeakValueDictionary()
        """By checksum, so that copies of a request hold one prompt between them."""
        self._ended: list[int] = []
        self._totals: Counter[str] = Counter()
        self._in_flight: deque[Step] = deque()
        self._pace = Pace(limits.step_seconds, limits.even_depth_tokens)
        self._speculator = Speculator(limits) if limits.lookup_guesses or limits.draft_model else None
        self.admissible_tokens = pool.capacity_pages * limits.page_tokens
        """The longest that a sequence which begins now may become. A longer prompt waits."""

    @property
    def sequences(self) -> Collection[Sequence]:
        """Oldest first."""
        return self._sequences.values()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, sequence_id: int, request: Request, arrived_at: float = 0, queued_at: float = 0) -> None:
        if not 0 < len(request.prompt) < self._limits.max_model_len or request.max_tokens < 1:
            raise ValueError(
                f"a prompt of {len(request.prompt)} tokens with max_tokens {request.max_tokens} "
                f"cannot run in a context of {self._limits.max_model_len}"
            )
        prompt = packed(request.prompt)
        twin = self._prompts.setdefault(zlib.crc32(prompt), prompt)
        request = replace(request, prompt=twin if twin == prompt else prompt)
        sequence = Sequence(sequence_id, request, self._limits.max_model_len, arrived_at, queued_at)
        self._sequences[sequence_id] = sequence
        self._waiting.append(sequence)

    def remove(self, sequence_id: int, has_failed: bool = False) -> None:
        """Finish or cancel a sequence. Unless it has failed, what it computed stays in the prefix cache."""
        sequence = self._sequences.pop(sequence_id, None)
        if sequence is None:
            return
        if self._speculator:
            self._speculator.forget(sequence_id)
        if not sequence.pages:
            self._reuse.forget_waiting(sequence)
            self._waiting.remove(sequence)
            return
        self._leave_batch(sequence)
        if has_failed:
            self._reuse.discard(sequence)
        else:
            self._reuse.snapshots.take(sequence)
            self._reuse.release(sequence)

    def refuse(self, sequence_id: int, reason: str) -> Event:
        self.remove(sequence_id)
        return sequence_id, Failure(reason, can_retry=True)

    def shrink(self, pages: int) -> dict[int, int]:
        """Returns the pages that have moved."""
        self._reuse.snapshots.take_back()
        self._reuse.stop_fetching()
        while self._pool.used_pages > pages:
            self._preempt_youngest()
        moves = self._pool.shrink_to(pages)
        for sequence in self._running:
            sequence.pages = [moves.get(page, page) for page in sequence.pages]
            sequence.spare_pages = [moves.get(page, page) for page in sequence.spare_pages]
        return moves

    def schedule(self) -> Step | None:
        """None also when the next step depends on the result of one in flight."""
        self._reuse.snapshots.take_back()
        self._reuse.snapshots.take_due(self._running)
        if self._in_flight and (self._in_flight[-1].speculates or self._wishes()):
            return None
        filling = Filling(self._limits, self._pace)
        preemptions_before = self._totals["preemptions_total"]
        # Preemption shortens the list from its end, which the loop has not reached.
        for sequence in self._running:
            if sequence.gap == 1 and filling.tokens_left and self._make_room(sequence):
                self._advance(sequence, filling)
        decoding = len(filling.chunks)
        # A sequence that was just preempted may have a token in flight, and there is no room anyway.
        self._read_prompts(filling, may_admit=self._totals["preemptions_total"] == preemptions_before)
        if not filling.chunks:
            return None
        if not self._in_flight and decoding == len(filling.chunks) == len(self._running):
            self._speculate(filling)
        ended, self._ended = tuple(self._ended), []
        chunks, draft_chunks = tuple(filling.chunks.values()), tuple(filling.draft_chunks)
        step = Step(self._pool.allocated_pages, ended, tuple(filling.started), chunks, draft_chunks)
        self._in_flight.append(step)
        return step

    def update(self, result: StepResult) -> list[Event]:
        """Take in a step's result. Sequences that have ended since its launch are passed over."""
        self._totals["steps_total"] += 1
        step = self._in_flight.popleft()
        self._reuse.snapshots.take_back()
        self._pace.note(step, result.seconds)
        events: list[Event] = []
        for sequence_id, message in result.failures.items():
            if sequence_id in self._sequences:
                self.remove(sequence_id, has_failed=True)
                events.append((sequence_id, Failure(message)))
        for sequence_id, logprobs in result.prompt_logprobs.items():
            if sequence := self._sequences.get(sequence_id):
                sequence.prompt_logprobs = sequence.prompt_logprobs or Logprobs()
                sequence.prompt_logprobs.extend(logprobs)
        if self._speculator:
            self._speculator.note(step, result, self._sequences)
        for sequence_id, tokens in result.tokens.items():
            if sequence := self._sequences.get(sequence_id):
                events += [(sequence_id, output) for output in self._accept(sequence, tokens, result)]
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
            if not self._reuse.stop_fetching() and self._preempt_youngest() is sequence:
                return False
        sequence.pages += pages
        return True

    def _preempt_youngest(self) -> Sequence:
        youngest = self._running[-1]
        self._leave_batch(youngest)
        self._reuse.snapshots.take(youngest)
        self._reuse.release(youngest)
        youngest.note_preempted()
        if self._speculator:
            self._speculator.drop_lookup(youngest.id)
        self._waiting.appendleft(youngest)
        self._totals["preemptions_total"] += 1
        return youngest

    def _read_prompts(self, filling: Filling, may_admit: bool) -> None:
        queue = [sequence for sequence in self._running if sequence.gap > 1]
        if may_admit and len(self._running) < self._limits.max_num_seqs:
            queue += islice(self._waiting, self._limits.max_num_seqs)
        if not queue:
            return
        first, passing = queue[0], self._passing(queue)
        filling.work_left = self._pace.allowed_work(is_streaming=True)
        # What finds no room is not passed, or it might never find any.
        if not self._seat(first, filling, is_first=True):
            return
        # They go before it, so that it gets whatever they cannot use.
        with filling.keeping(1 - _PASSING_SHARE, first):
            for sequence in passing:
                self._read(sequence, filling)
        # Pages come from the disk a buffer a step, so long steps would hold them up.
        if not filling.chunks and not self._reuse.is_fetching:
            filling.work_left = self._pace.allowed_work(is_streaming=False)
        if first.pages:
            self._advance(first, filling)
        for sequence in queue[1:]:
            if sequence.id not in filling.chunks and not self._read(sequence, filling):
                return

    def _passing(self, queue: list[Sequence]) -> list[Sequence]:
        """Those with at most half as much to read as the first, shortest first."""
        if self._waiting and self._waiting[0].has_begun:  # memory is short, and it was here before
            queue = [queue[0], *(sequence for sequence in queue[1:] if sequence.pages)]
        lengths = {sequence: len(self._reuse.unread(sequence)) for sequence in queue}
        short = [sequence for sequence in queue[1:] if 2 * lengths[sequence] <= lengths[queue[0]]]
        return sorted(short, key=lengths.__getitem__)

    def _read(self, sequence: Sequence, filling: Filling) -> bool:
        """False if there is no room for it."""
        is_seated = self._seat(sequence, filling)
        if is_seated and sequence.pages:
            self._advance(sequence, filling)
        return is_seated

    def _seat(self, sequence: Sequence, filling: Filling, is_first: bool = False) -> bool:
        """False if there is no room for it. Otherwise it now runs, or waits for pages on their way."""
        if not filling.has_room:
            return False
        if sequence.pages or self._reuse.follows_another(sequence, self._running, self.admissible_tokens):
            return True
        is_too_long = not sequence.has_begun and len(sequence.tokens) >= self.admissible_tokens
        is_unscorable = sequence.unscored and not filling.scored_left
        if is_too_long or is_unscorable or len(self._running) >= self._limits.max_num_seqs:
            return False
        # Those behind it may hold pages for what they read from the disk.
        outcome = self._reuse.seat(sequence, self.admissible_tokens)
        if outcome == "no room" and is_first and self._reuse.stop_fetching():
            outcome = self._reuse.seat(sequence, self.admissible_tokens)
        if isinstance(outcome, Start):
            self._admit(sequence)
            filling.started.append(outcome)
        return outcome != "no room"

    def _admit(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        self._running.append(sequence)
        sequence.note_running()
        if not sequence.has_begun:
            sequence.final_length = min(sequence.final_length, self.admissible_tokens)
            prompt_tokens = len(sequence.request.prompt)
            sequence.cached_tokens = cached_tokens = min(sequence.computed, prompt_tokens)
            self._totals.update(prompt_tokens_total=prompt_tokens, cached_tokens_total=cached_tokens)
            self._totals["disk_hit_tokens_total"] += min(sequence.disk_hit_tokens, cached_tokens)
            sequence.admitted_at = time.monotonic()

    def _advance(self, sequence: Sequence, filling: Filling) -> None:
        is_reading = sequence.gap > 1 or sequence.computed < len(sequence.request.prompt)
        self._totals["prefill_tokens_total"] += is_reading * filling.advance(sequence)
        self._reuse.publish(sequence)

    def _wishes(self) -> list[Wish]:
        batch, limits = self._running, self._limits
        if (
            not self._speculator
            or not 0 < len(batch) < limits.max_step_tokens
            or any(each.gap > 1 for each in batch)
        ):
            return []
        return self._speculator.wishes(
            batch, min(limits.max_step_sampled, limits.max_step_tokens) - len(batch)
        )

    def _speculate(self, filling: Filling) -> None:
        filling.work_left = self._pace.allowed_work(is_streaming=True)
        for wish in self._wishes():
            sequence = wish.sequence
            needed_pages = ceil_div(sequence.computed + wish.guesses, self._limits.page_tokens)
            # A guess is never worth a preemption.
            if (pages := self._pool.acquire((), max(needed_pages - len(sequence.pages), 0))) is not None:
                sequence.pages += pages
                filling.grant(wish)
                self._totals["guessed_tokens_total"] += wish.guesses

    def _accept(self, sequence: Sequence, tokens: list[int], result: StepResult) -> list[Output]:
        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs or (), None
        logprobs, embedding = result.logprobs.get(sequence.id), result.embeddings.get(sequence.id, b"")
        cached_tokens = sequence.cached_tokens or 0
        is_first = len(sequence.tokens) == len(sequence.request.prompt)
        seconds = time.monotonic() - sequence.admitted_at if is_first else 0
        sequence.samples_in_flight -= 1
        outputs: list[Output] = []
        for index, token in enumerate(tokens):
            sequence.computed += index > 0  # the token before it was a guess, and right
            finish_reason, logprob = sequence.append(token), logprobs[index] if logprobs else None
            outputs.append(
                Output(token, finish_reason, logprob, cached_tokens, prompt_logprobs, embedding, seconds)
            )
            prompt_logprobs, seconds = (), 0
            if finish_reason:
                self.remove(sequence.id)
                break
        self._totals["generated_tokens_total"] += len(outputs)
        self._totals["accepted_tokens_total"] += len(outputs) - 1
        return outputs

    def _leave_batch(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._ended.append(sequence.id)
