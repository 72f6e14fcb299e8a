"""Schedules continuous batching over a paged KV pool.

Every step decodes first, and then prefills chunks of prompts. `RequestQueue` says whose turn it is, and who
is preempted when pages run out. Some sequence always advances, so any request that fits the pool alone
finishes.
"""

import logging
import time
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from weakref import WeakValueDictionary

from mlxserve.core.kv_cache.disk.disk import Disk
from mlxserve.core.kv_cache.disk.tier import DiskTier
from mlxserve.core.kv_cache.groups import PageGroup, PageGroups, Sizes
from mlxserve.core.kv_cache.manager import KVCacheManager
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Failure, Logprobs, Output, Request, packed
from mlxserve.core.scheduler.chunk_sizer import ChunkSizer
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.encoder_cache import EncoderCache
from mlxserve.core.scheduler.request_queue import PrefillLine, RequestQueue
from mlxserve.core.scheduler.step_builder import StepBuilder
from mlxserve.core.sequence import Sequence
from mlxserve.core.spec_decode.policy import Speculator
from mlxserve.core.spec_decode.proposers import Proposal
from mlxserve.core.status import EngineStats
from mlxserve.core.step import PageStore, Start, Step, StepResult, WindowStore

logger = logging.getLogger(__name__)

EngineEvent = tuple[int, Output | Failure]

# Short prompts may take this share of a step from the long prompt whose turn it is.
_OVERTAKING_SHARE = 0.75


class Scheduler:
    """Chooses the tokens that each step computes, and turns each step's result into outputs.

    It holds no tensors and has no phases. A sequence has tokens known and tokens computed, and a step narrows
    the gap, which covers chunked prefill, prefix cache hits, decode and preemption.
    """

    def __init__(
        self,
        limits: SchedulerConfig,
        pool: PagePool,
        store: PageStore,
        tier: DiskTier | None = None,
        window_store: WindowStore | None = None,
        window_disk: Disk | None = None,
    ) -> None:
        if limits.max_model_len > limits.tokens_within(pool.capacity_pages):
            raise ValueError("the pool cannot hold one sequence of max_model_len")
        self._limits = limits
        self.groups = PageGroups(PageGroup(pool, tier), limits.window, window_store, window_disk)
        self._kv_cache = KVCacheManager(limits, self.groups, store)
        self._sequences: dict[int, Sequence] = {}
        self._begun: dict[int, Sequence] = {}
        self.queue = RequestQueue(limits.max_num_seqs)
        self._running = self.queue.running
        self._overdue: Sequence | None = None
        self._prompts: WeakValueDictionary[int, array[int]] = WeakValueDictionary()
        """The prompts by checksum, so that copies of a request share one."""
        self._ended: list[int] = []
        self._totals: Counter[str] = Counter()
        self.in_flight: deque[Step] = deque()
        """The steps that `schedule` has returned and whose results `update` has yet to get, oldest first."""
        self._sizer = ChunkSizer(limits.step_seconds, limits.even_depth_tokens)
        self._encodings = EncoderCache(limits.tower, self._running) if limits.tower else None
        self._speculator = Speculator(limits) if limits.speculates else None
        self.admissible_tokens = limits.tokens_within(pool.capacity_pages)
        """The longest sequence that there is room for beside the loaded models. A longer prompt waits."""
        self.attainable_tokens = self.admissible_tokens
        """The longest that a sequence which begins now may become, once idle models have unloaded."""
        self.allowed_pages = pool.capacity_pages
        """The size that the memory budget allows the pool just now."""

    @property
    def sequences(self) -> Collection[Sequence]:
        """All open sequences, oldest first."""
        return self._sequences.values()

    @property
    def begun(self) -> Collection[Sequence]:
        """The sequences that run, or that have run and been preempted."""
        return self._begun.values()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, sequence_id: int, request: Request, arrived_at: float = 0, queued_at: float = 0) -> None:
        longest_length = request.longest_length(self._limits.max_model_len)
        if not 0 < len(request.prompt) < longest_length or request.max_tokens < 1:
            raise ValueError(
                f"a prompt of {len(request.prompt)} tokens with max_tokens {request.max_tokens} "
                f"cannot run in a context of {self._limits.max_model_len}"
            )
        tile_tokens = self._limits.tower.tile_tokens if self._limits.tower else 0
        if any(tile.tokens > tile_tokens for tile in request.tiles):
            raise ValueError("the model was loaded without the vision tower that this request's images need")
        prompt = packed(request.prompt)
        known = self._prompts.setdefault(zlib.crc32(prompt), prompt)
        request = replace(request, prompt=known if known == prompt else prompt)
        sequence = Sequence(sequence_id, request, self._limits.max_model_len, arrived_at, queued_at)
        self._sequences[sequence_id] = sequence
        self.queue.add(sequence)

    def remove(self, sequence_id: int, has_failed: bool = False, takes_snapshot: bool = True) -> None:
        """Finishes or cancels a sequence. Unless it has failed, its KV stays in the prefix cache."""
        sequence = self._sequences.pop(sequence_id, None)
        if sequence is None:
            return
        self._begun.pop(sequence_id, None)
        self.queue.remove(sequence)
        if self._speculator:
            self._speculator.forget(sequence_id)
        if not sequence.pages:
            self._kv_cache.forget_waiting(sequence)
            return
        self._ended.append(sequence_id)
        if has_failed:
            self._kv_cache.discard(sequence)
            return
        if takes_snapshot:
            self._kv_cache.snapshots.take(sequence)
        self._kv_cache.free(sequence)

    def refuse(self, sequence_id: int, reason: str) -> EngineEvent:
        """Removes a sequence, and returns the failure that tells its client to try again."""
        self.remove(sequence_id)
        return sequence_id, Failure(reason, can_retry=True)

    def shrink(self, pages: int | None) -> list[tuple[int, dict[int, int]]]:
        """Shrinks the pools to this many pages in all, preempting if it must. With None it rebalances them.

        Returns, for each group, the size that is left and the new number of each page that has moved.
        """
        groups, sizes = self.groups, self.groups.rebalanced
        groups.rebalanced = None
        self._kv_cache.snapshots.release_restored()
        self._kv_cache.stop_fetching()
        if pages is not None:
            while groups.used_pages > pages:
                self._preempt(self.queue.victim())
            sizes = groups.sizes_within(pages)
        assert sizes is not None
        kept = Sizes(*map(min, groups.allocated, map(max, sizes, groups.used)))
        moves = [group.pool.shrink_to(size) for group, size in zip(groups.all, kept, strict=False)]
        for sequence in self._running:
            sequence.pages = [moves[0].get(page, page) for page in sequence.pages]
            sequence.spare_pages = [moves[0].get(page, page) for page in sequence.spare_pages]
            sequence.window_pages = [moves[-1].get(page, page) for page in sequence.window_pages]
        # At once, or the pool that gave way would take the memory back for its cache.
        for group, size in zip(groups.all, sizes, strict=False):
            if pages is None and size > group.pool.allocated_pages:
                group.pool.grow(group.pool.allocated_pages + 1, size)
        return list(zip(kept, moves, strict=False))

    def schedule(self) -> Step | None:
        """Chooses the next step's decodes, prefill chunks and drafts.

        Returns None when there is no work, or when the step in flight must finish or the pools be
        rebalanced first.
        """
        self._kv_cache.snapshots.release_restored()
        self._kv_cache.snapshots.take_due(self._running)
        if self.in_flight and (self.in_flight[-1].speculates or self._proposals()):
            return None
        builder = StepBuilder(self._limits, self._sizer, self._encodings)
        preemptions_before = self._totals["preemptions_total"]
        self._preempt_for_overdue()
        if not self._allocate_next_tokens():
            return None
        for sequence in self._running:
            if sequence.gap == 1 and builder.tokens_left:
                self._schedule_chunk(sequence, builder)
        decoding = len(builder.chunks)
        # A sequence that was just preempted may have a token in flight.
        may_admit = self._totals["preemptions_total"] == preemptions_before
        self._schedule_prefills(builder, may_admit)
        if may_admit and len(self._sequences) > len(self._running):
            self._overdue = self.queue.overdue(self._blocked_by_overtakers())
        if not builder.chunks:
            return None
        if not self.in_flight and decoding == len(builder.chunks) == len(self._running):
            self._speculate(builder)
        ended, self._ended = tuple(self._ended), []
        chunks, draft_chunks = tuple(builder.chunks.values()), tuple(builder.draft_chunks)
        sizes = self.groups.allocated
        encodings = self._encodings.end_step() if self._encodings else ((), ())
        step = Step(sizes.full, ended, tuple(builder.started), chunks, draft_chunks, sizes.window, *encodings)
        self.in_flight.append(step)
        return step

    def update(self, result: StepResult) -> list[EngineEvent]:
        """Applies the result of the oldest step in flight, skipping sequences that have ended meanwhile."""
        self._totals["steps_total"] += 1
        step = self.in_flight.popleft()
        self._kv_cache.snapshots.release_restored()
        self._sizer.note(step, result.seconds)
        if step.encodings and (tower := self._limits.tower):
            work = sum(tower.block_work(each.tile.tokens) * len(each.blocks) for each in step.encodings)
            self._sizer.note_encoding(work, result.encoding_seconds)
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
            kv_allocated_tokens=self.groups.allocated_pages * self._limits.page_tokens,
            kv_used_tokens=self.groups.used_pages * self._limits.page_tokens,
            **self._totals,
        )

    def _preempt_for_overdue(self) -> None:
        """Preempts as many as it takes to admit the sequence that the last step found overdue, or none.

        They go all at once. One by one, each would be admitted again to the room that was not yet enough.
        """
        overdue, self._overdue = self._overdue, None
        if overdue is None or overdue.id not in self._sequences:
            return
        candidates = self.queue.preemptible_for(overdue)
        for count in range(1, len(candidates) + 1):
            staying = [each for each in self._running if each not in candidates[:count]]
            # With nobody left, the pool's limit is another model's doing, and that one must yield next.
            if not staying or self._kv_cache.pages_needed(overdue, staying) <= self.allowed_pages:
                for victim in candidates[:count]:
                    self._preempt(victim, ends_turn=True)
                return

    def _allocate_next_tokens(self) -> bool:
        """Gives each running sequence the pages for its next token, or returns False to rebalance first.

        This comes before any chunk is scheduled, since any sequence may be preempted for a page.
        """
        self._kv_cache.slide_windows(self._running)
        page_tokens, tower = self._limits.page_tokens, self._limits.tower
        ends = {each: each.computed + 1 for each in self._running if each.computed % page_tokens == 0}
        if tower and tower.whole_tiles:
            ends |= {each: tile.end for each in self._running if each.gap > 1 and (tile := each.next_tile)}
        for sequence, end in ends.items():
            while sequence.pages and sequence.gap:
                if self._kv_cache.extend(sequence, end, self.allowed_pages):
                    break
                if self.groups.rebalanced:
                    return False
                if not self._kv_cache.stop_fetching():
                    self._preempt(self.queue.victim())
        return True

    def _preempt(self, sequence: Sequence, ends_turn: bool = False) -> None:
        """Frees a sequence's pages and queues it again. It later resumes from the prefix cache."""
        self.queue.requeue(sequence, ends_turn)
        self._ended.append(sequence.id)
        self._kv_cache.snapshots.take(sequence)
        self._kv_cache.free(sequence)
        sequence.note_preempted()
        if self._speculator:
            self._speculator.note_preempted(sequence.id)
        self._totals["preemptions_total"] += 1

    def _blocked_by_overtakers(self) -> bool:
        """Tells whether the sequence that waits for memory is kept out only by those that overtook it."""
        if (blocked := self.queue.blocked) is None:
            return False
        if blocked.has_begun and len(blocked.tokens) > self.admissible_tokens:
            return False  # the requests behind it may hold the memory that it lacks, until they have run
        overtakers = self.queue.overtakers()
        free_pages = self.allowed_pages - self.groups.used_pages + self._kv_cache.held_pages(overtakers)
        needed_pages = self._limits.pages_for(len(blocked.tokens))
        return needed_pages <= free_pages or len(overtakers) == len(self._running)

    def _schedule_prefills(self, builder: StepBuilder, may_admit: bool) -> None:
        """Fills the rest of the step with prefill chunks, admitting waiting sequences in their turn."""

        def free_places() -> int:
            return self._limits.max_num_seqs - len(self._running) if may_admit else 0

        prefilling = [sequence for sequence in self._running if sequence.gap > 1]
        if not (prefilling or (free_places() and self.queue.next_up())):
            return
        builder.work_left = self._sizer.allowed_work(is_streaming=True)
        if free_places() and (blocked := self.queue.blocked):
            self._prefill(blocked, builder, PrefillLine([blocked], places=1))
        lines = self.queue.lines(prefilling, free_places(), may_overtake=not self._blocked_by_overtakers())
        has_leader = is_leader_done = False
        for line in lines:
            # Another's many prompts would hold up a lone one's first token. They lead the next step.
            if is_leader_done and len(line.sequences) > 1:
                continue
            chunks_before = len(builder.chunks)
            self._prefill_line(line, builder, is_alone=len(lines) == 1)
            if not has_leader and len(builder.chunks) > chunks_before:
                has_leader = True
                is_leader_done = len(line.sequences) == 1 and list(builder.chunks.values())[-1].samples
                self.queue.note_leading(line)

    def _prefill_line(self, line: PrefillLine, builder: StepBuilder, is_alone: bool) -> None:
        first, others = line.sequences[0], line.sequences[1:]
        if not self._try_admit(first, builder, line):
            return
        # Short prompts go before the first, so that it gets whatever they cannot use.
        with builder.reserving(1 - _OVERTAKING_SHARE, first):
            for sequence in self._overtaking(first, others):
                self._prefill(sequence, builder, line)
        # Pages come from the disk a buffer a step, so long steps would hold them up.
        if is_alone and not builder.chunks and not self._kv_cache.is_fetching:
            builder.work_left = self._sizer.allowed_work(is_streaming=False)
        if first.pages:
            self._schedule_chunk(first, builder)
        for sequence in others:
            if sequence.id not in builder.chunks and not self._prefill(sequence, builder, line):
                return

    def _overtaking(self, first: Sequence, others: list[Sequence]) -> list[Sequence]:
        """Returns those of `others` with at most half as much to prefill as the first, shortest first."""
        # One that was preempted was here before, and must get its pages back before they are evicted.
        if any(sequence.has_begun and not sequence.pages for sequence in (first, *others)):
            others = [sequence for sequence in others if sequence.pages]
        lengths = {sequence: len(self._kv_cache.uncomputed(sequence)) for sequence in (first, *others)}
        short = [sequence for sequence in others if 2 * lengths[sequence] <= lengths[first]]
        return sorted(short, key=lengths.__getitem__)

    def _prefill(self, sequence: Sequence, builder: StepBuilder, line: PrefillLine) -> bool:
        """Schedules a prefill chunk for the sequence. Returns False if there is no room for it."""
        has_room = self._try_admit(sequence, builder, line)
        if has_room and sequence.pages:
            self._schedule_chunk(sequence, builder)
        return has_room

    def _try_admit(self, sequence: Sequence, builder: StepBuilder, line: PrefillLine) -> bool:
        """Admits a sequence that is waiting, and returns False if there is no room for it.

        After True it runs, or it waits for pages that the disk or another sequence is about to supply.
        """
        if not builder.has_room:
            return False
        if sequence.pages or self._kv_cache.follows_another(sequence, self._running, self.admissible_tokens):
            return True
        if not line.places or (sequence.unscored and not builder.scored_left):
            return False
        if not sequence.has_begun and len(sequence.tokens) >= self.admissible_tokens:
            self.queue.block(sequence)
            return False
        outcome = self._kv_cache.allocate(sequence, self.admissible_tokens, self.allowed_pages)
        if outcome == "no room":
            was_first = self.queue.blocked is sequence
            self.queue.block(sequence)
            # Those behind it may hold pages for what they fetch from the disk.
            may_take = self.queue.blocked is sequence and (not was_first or self._blocked_by_overtakers())
            if may_take and self._kv_cache.stop_fetching():
                outcome = self._kv_cache.allocate(sequence, self.admissible_tokens, self.allowed_pages)
        if isinstance(outcome, Start):
            line.places -= 1
            self._admit(sequence)
            builder.started.append(outcome)
        return outcome != "no room"

    def _admit(self, sequence: Sequence) -> None:
        self.queue.admit(sequence)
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

    def _schedule_chunk(self, sequence: Sequence, builder: StepBuilder) -> None:
        count = 1
        if sequence.gap > 1:
            count = self._kv_cache.cover(sequence, builder.affordable(sequence), self.allowed_pages)
        is_prefill = sequence.gap > 1 or sequence.computed < len(sequence.request.prompt)
        self._totals["prefill_tokens_total"] += is_prefill * builder.advance(sequence, count)
        self._kv_cache.publish(sequence)

    def _proposals(self) -> list[Proposal]:
        batch, limits = self._running, self._limits
        if (
            not self._speculator
            or not 0 < len(batch) < limits.max_step_tokens
            or len(batch) > limits.max_drafting_seqs
            or any(each.gap > 1 for each in batch)
        ):
            return []
        return self._speculator.propose(
            batch, min(limits.max_step_sampled, limits.max_step_tokens) - len(batch)
        )

    def _speculate(self, builder: StepBuilder) -> None:
        """Adds drafts to a step that holds only decodes."""
        builder.work_left = self._sizer.allowed_work(is_streaming=True)
        for proposal in self._proposals():
            sequence = proposal.sequence
            # A draft is never worth a preemption.
            if self._kv_cache.extend(sequence, sequence.computed + proposal.draft_count, self.allowed_pages):
                builder.add_drafts(proposal)
                self._totals["guessed_tokens_total"] += proposal.draft_count

    def _accept(self, sequence: Sequence, tokens: list[int], result: StepResult) -> list[Output]:
        """Appends a step's tokens to their sequence, and ends it if one of them finishes it."""
        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs or (), None
        logprobs, embedding = result.logprobs.get(sequence.id), result.embeddings.get(sequence.id, b"")
        cached_tokens = sequence.cached_tokens or 0
        is_first = len(sequence.tokens) == len(sequence.request.prompt)
        seconds = time.monotonic() - sequence.admitted_at if is_first else 0
        sequence.samples_in_flight -= 1
        outputs: list[Output] = []
        for index, token in enumerate(tokens):
            sequence.computed += index > 0  # the token before it was a draft, and was accepted
            finish_reason, logprob = sequence.append(token), logprobs[index] if logprobs else None
            outputs.append(
                Output(token, finish_reason, logprob, cached_tokens, prompt_logprobs, embedding, seconds)
            )
            prompt_logprobs, seconds = (), 0
            if finish_reason == "length" and sequence.final_length < sequence.wanted_length:
                logger.warning(
                    "A reply ended at a length of %s tokens, short of its %s, because other models or "
                    "requests hold the memory for more. `mlxserve ps` lists them.",
                    f"{sequence.final_length:,}",
                    f"{sequence.wanted_length:,}",
                )
            if finish_reason:
                # If its length was cut during the step, its state has taken in drafts beyond its end.
                self.remove(sequence.id, takes_snapshot=index == len(tokens) - 1)
                break
        self._totals["generated_tokens_total"] += len(outputs)
        self._totals["accepted_tokens_total"] += len(outputs) - 1
        return outputs
