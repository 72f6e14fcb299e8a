"""Continuous batching over a paged KV pool.

Every step decodes first, and then reads prompts. `Turns` says whose they are, and who gives up its pages when
they run out. Some sequence always advances, so any request that fits the pool alone finishes.
"""

import time
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from weakref import WeakValueDictionary

from mlxserve.core.kv_cache.disk.tier import DiskTier
from mlxserve.core.kv_cache.manager import KVCacheManager
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Failure, Logprobs, Output, Request, packed
from mlxserve.core.scheduler.chunk_sizer import ChunkSizer
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.request_queue import Line, Turns
from mlxserve.core.scheduler.step_builder import StepBuilder
from mlxserve.core.sequence import Sequence
from mlxserve.core.spec_decode.policy import Proposal, Speculator
from mlxserve.core.status import EngineStats
from mlxserve.core.step import PageStore, Start, Step, StepResult
from mlxserve.core.units import ceil_div

EngineEvent = tuple[int, Output | Failure]

# The most of a step that short prompts take from the one whose turn it is.
_PASSING_SHARE = 0.75


class Scheduler:
    def __init__(
        self, limits: SchedulerConfig, pool: PagePool, store: PageStore, tier: DiskTier | None = None
    ) -> None:
        if limits.max_model_len > pool.capacity_pages * limits.page_tokens:
            raise ValueError("the pool cannot hold one sequence of max_model_len")
        self._limits = limits
        self._pool = pool
        self._reuse = KVCacheManager(limits, pool, store, tier)
        self._sequences: dict[int, Sequence] = {}
        self._begun: dict[int, Sequence] = {}
        self.turns = Turns(limits.max_num_seqs)
        self._running = self.turns.running
        self._overdue: tuple[Sequence, Sequence] | None = None
        self._prompts: WeakValueDictionary[int, array[int]] = WeakValueDictionary()
        """By checksum, so that copies of a request hold one prompt between them."""
        self._ended: list[int] = []
        self._totals: Counter[str] = Counter()
        self._in_flight: deque[Step] = deque()
        self._pace = ChunkSizer(limits.step_seconds, limits.even_depth_tokens)
        self._speculator = Speculator(limits) if limits.lookup_guesses or limits.draft_model else None
        self.admissible_tokens = pool.capacity_pages * limits.page_tokens
        """The longest sequence that there is room for beside the loaded models. A longer prompt waits."""
        self.attainable_tokens = self.admissible_tokens
        """The longest that a sequence which begins now may become, once idle models have unloaded."""
        self.allowed_pages = pool.capacity_pages
        """How large the pool may be just now."""

    @property
    def sequences(self) -> Collection[Sequence]:
        """Oldest first."""
        return self._sequences.values()

    @property
    def begun(self) -> Collection[Sequence]:
        """Those that run, or have been preempted."""
        return self._begun.values()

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
        self.turns.add(sequence)

    def remove(self, sequence_id: int, has_failed: bool = False) -> None:
        """Finish or cancel a sequence. Unless it has failed, what it computed stays in the prefix cache."""
        sequence = self._sequences.pop(sequence_id, None)
        if sequence is None:
            return
        self._begun.pop(sequence_id, None)
        self.turns.remove(sequence)
        if self._speculator:
            self._speculator.forget(sequence_id)
        if not sequence.pages:
            self._reuse.forget_waiting(sequence)
            return
        self._ended.append(sequence_id)
        if has_failed:
            self._reuse.discard(sequence)
        else:
            self._reuse.snapshots.take(sequence)
            self._reuse.release(sequence)

    def refuse(self, sequence_id: int, reason: str) -> EngineEvent:
        self.remove(sequence_id)
        return sequence_id, Failure(reason, can_retry=True)

    def shrink(self, pages: int) -> dict[int, int]:
        """Returns the pages that have moved."""
        self._reuse.snapshots.take_back()
        self._reuse.stop_fetching()
        while self._pool.used_pages > pages:
            self._preempt(self.turns.victim())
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
        filling = StepBuilder(self._limits, self._pace)
        preemptions_before = self._totals["preemptions_total"]
        self._make_way()
        self._make_room()
        for sequence in self._running:
            if sequence.gap == 1 and filling.tokens_left:
                self._advance(sequence, filling)
        decoding = len(filling.chunks)
        # A sequence that was just preempted may have a token in flight.
        may_admit = self._totals["preemptions_total"] == preemptions_before
        self._read_prompts(filling, may_admit)
        if may_admit and len(self._sequences) > len(self._running):
            self._overdue = self.turns.overdue(self._is_blocked_ones_turn())
        if not filling.chunks:
            return None
        if not self._in_flight and decoding == len(filling.chunks) == len(self._running):
            self._speculate(filling)
        ended, self._ended = tuple(self._ended), []
        chunks, draft_chunks = tuple(filling.chunks.values()), tuple(filling.draft_chunks)
        step = Step(self._pool.allocated_pages, ended, tuple(filling.started), chunks, draft_chunks)
        self._in_flight.append(step)
        return step

    def update(self, result: StepResult) -> list[EngineEvent]:
        """Take in a step's result. Sequences that have ended since its launch are passed over."""
        self._totals["steps_total"] += 1
        step = self._in_flight.popleft()
        self._reuse.snapshots.take_back()
        self._pace.note(step, result.seconds)
        events: list[EngineEvent] = []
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
            waiting=len(self._sequences) - len(self._running),
            kv_allocated_tokens=self._pool.allocated_pages * self._limits.page_tokens,
            kv_used_tokens=self._pool.used_pages * self._limits.page_tokens,
            **self._totals,
        )

    def _make_way(self) -> None:
        """Preempts for the sequence that the last step found overdue, unless either has ended since."""
        if self._overdue:
            (owed, victim), self._overdue = self._overdue, None
            if owed.id in self._sequences and victim.pages:
                self._preempt(victim, ends_turn=True)

    def _make_room(self) -> None:
        """Gets a page for each decode that needs one, before any has a chunk, since any may be preempted."""
        page_tokens = self._limits.page_tokens
        for sequence in [each for each in self._running if each.computed >= len(each.pages) * page_tokens]:
            while sequence.pages and sequence.gap == 1:
                if (pages := self._pool.acquire((), 1)) is not None:
                    sequence.pages += pages
                    break
                if not self._reuse.stop_fetching():
                    self._preempt(self.turns.victim())

    def _preempt(self, sequence: Sequence, ends_turn: bool = False) -> None:
        self.turns.requeue(sequence, ends_turn)
        self._ended.append(sequence.id)
        self._reuse.snapshots.take(sequence)
        self._reuse.release(sequence)
        sequence.note_preempted()
        if self._speculator:
            self._speculator.drop_lookup(sequence.id)
        self._totals["preemptions_total"] += 1

    def _is_blocked_ones_turn(self) -> bool:
        """Whether the sequence that waits for memory would have it, but for those that passed it."""
        if (blocked := self.turns.blocked) is None:
            return False
        passers = self.turns.passers()
        free_pages = self.allowed_pages - self._pool.used_pages + sum(len(each.pages) for each in passers)
        needed_pages = ceil_div(len(blocked.tokens), self._limits.page_tokens)
        return needed_pages <= free_pages or len(passers) == len(self._running)

    def _read_prompts(self, filling: StepBuilder, may_admit: bool) -> None:
        def free_places() -> int:
            return self._limits.max_num_seqs - len(self._running) if may_admit else 0

        reading = [sequence for sequence in self._running if sequence.gap > 1]
        if not (reading or (free_places() and self.turns.next_up())):
            return
        filling.work_left = self._pace.allowed_work(is_streaming=True)
        if free_places() and (blocked := self.turns.blocked):
            self._read(blocked, filling, Line([blocked], places=1))
        lines = self.turns.lines(reading, free_places(), may_pass=not self._is_blocked_ones_turn())
        has_leader = False
        for line in lines:
            chunks_before = len(filling.chunks)
            self._read_line(line, filling, is_alone=len(lines) == 1)
            if not has_leader and len(filling.chunks) > chunks_before:
                has_leader = True
                self.turns.note_leading(line)

    def _read_line(self, line: Line, filling: StepBuilder, is_alone: bool) -> None:
        first, others = line.sequences[0], line.sequences[1:]
        if not self._seat(first, filling, line):
            return
        # They go before it, so that it gets whatever they cannot use.
        with filling.keeping(1 - _PASSING_SHARE, first):
            for sequence in self._passing(first, others):
                self._read(sequence, filling, line)
        # Pages come from the disk a buffer a step, so long steps would hold them up.
        if is_alone and not filling.chunks and not self._reuse.is_fetching:
            filling.work_left = self._pace.allowed_work(is_streaming=False)
        if first.pages:
            self._advance(first, filling)
        for sequence in others:
            if sequence.id not in filling.chunks and not self._read(sequence, filling, line):
                return

    def _passing(self, first: Sequence, others: list[Sequence]) -> list[Sequence]:
        """Those with at most half as much to read as the first, shortest first."""
        # One that was preempted was here before, and must get its pages back before they are evicted.
        if any(sequence.has_begun and not sequence.pages for sequence in (first, *others)):
            others = [sequence for sequence in others if sequence.pages]
        lengths = {sequence: len(self._reuse.unread(sequence)) for sequence in (first, *others)}
        short = [sequence for sequence in others if 2 * lengths[sequence] <= lengths[first]]
        return sorted(short, key=lengths.__getitem__)

    def _read(self, sequence: Sequence, filling: StepBuilder, line: Line) -> bool:
        """False if there is no room for it."""
        is_seated = self._seat(sequence, filling, line)
        if is_seated and sequence.pages:
            self._advance(sequence, filling)
        return is_seated

    def _seat(self, sequence: Sequence, filling: StepBuilder, line: Line) -> bool:
        """False if there is no room for it. Otherwise it now runs, or waits for pages on their way."""
        if not filling.has_room:
            return False
        if sequence.pages or self._reuse.follows_another(sequence, self._running, self.admissible_tokens):
            return True
        if not line.places or (sequence.unscored and not filling.scored_left):
            return False
        if not sequence.has_begun and len(sequence.tokens) >= self.admissible_tokens:
            self.turns.block(sequence)
            return False
        outcome = self._reuse.seat(sequence, self.admissible_tokens)
        if outcome == "no room":
            was_first = self.turns.blocked is sequence
            self.turns.block(sequence)
            # Those behind it may hold pages for what they read from the disk.
            may_take = self.turns.blocked is sequence and (not was_first or self._is_blocked_ones_turn())
            if may_take and self._reuse.stop_fetching():
                outcome = self._reuse.seat(sequence, self.admissible_tokens)
        if isinstance(outcome, Start):
            line.places -= 1
            self._admit(sequence)
            filling.started.append(outcome)
        return outcome != "no room"

    def _admit(self, sequence: Sequence) -> None:
        self.turns.admit(sequence)
        sequence.note_running()
        if not sequence.has_begun:
            self._begun[sequence.id] = sequence
            sequence.final_length = min(sequence.final_length, self.attainable_tokens)
            sequence.promised_length = min(sequence.final_length, self.admissible_tokens)
            prompt_tokens = len(sequence.request.prompt)
            sequence.cached_tokens = cached_tokens = min(sequence.computed, prompt_tokens)
            self._totals.update(prompt_tokens_total=prompt_tokens, cached_tokens_total=cached_tokens)
            self._totals["disk_hit_tokens_total"] += min(sequence.disk_hit_tokens, cached_tokens)
            sequence.admitted_at = time.monotonic()

    def _advance(self, sequence: Sequence, filling: StepBuilder) -> None:
        is_reading = sequence.gap > 1 or sequence.computed < len(sequence.request.prompt)
        self._totals["prefill_tokens_total"] += is_reading * filling.advance(sequence)
        self._reuse.publish(sequence)

    def _wishes(self) -> list[Proposal]:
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

    def _speculate(self, filling: StepBuilder) -> None:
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
