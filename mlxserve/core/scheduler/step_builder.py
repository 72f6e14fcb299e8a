"""Builds one step from decodes, prefill chunks and drafts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlxserve.core.request import Tile
from mlxserve.core.scheduler.chunk_sizer import LEAST_CHUNK_TOKENS, ChunkSizer
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.encoder_cache import EncoderCache
from mlxserve.core.sequence import Sequence
from mlxserve.core.spec_decode.proposers import Proposal
from mlxserve.core.step import Chunk, Start


class StepBuilder:
    """Collects the chunks of one step, within its budgets of tokens, scored rows and time."""

    def __init__(
        self, limits: SchedulerConfig, sizer: ChunkSizer, encodings: EncoderCache | None = None
    ) -> None:
        self._encodings = encodings
        self._limits = limits
        self._sizer = sizer
        self.tokens_left = limits.max_step_tokens
        self.scored_left = limits.max_step_scored
        self.work_left = math.inf
        self.started: list[Start] = []
        self.chunks: dict[int, Chunk] = {}
        """The chunks so far, by sequence id."""
        self.draft_chunks: list[Chunk] = []

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.work_left > 0

    @contextmanager
    def reserving(self, share: float, sequence: Sequence) -> Iterator[None]:
        """Holds back, within the block, a share of what is left and the rows that `sequence` must score."""
        tokens, scored = math.ceil(share * self.tokens_left), min(len(sequence.unscored), self.scored_left)
        work = share * self.work_left if math.isfinite(self.work_left) else 0
        self.tokens_left -= tokens
        self.scored_left -= scored
        self.work_left -= work
        yield
        self.tokens_left += tokens
        self.scored_left += scored
        self.work_left += work

    def advance(self, sequence: Sequence, count: int) -> int:
        """Adds this much of the sequence's gap, and returns how much that is."""
        start, gap = sequence.computed, sequence.gap
        if not (count or sequence.next_tile):
            return 0
        scored = sequence.unscored[: max(0, start + count - sequence.unscored.start)]
        self.chunks[sequence.id] = Chunk(
            sequence_id=sequence.id,
            start=start,
            count=count,
            tokens=tuple(sequence.tokens[start : start + count]) or (None if count else ()),
            new_pages=sequence.announce_pages(),
            samples=count == gap,
            scored=scored,
            next_token=0 if count == gap else sequence.tokens[start + count],
            new_window_pages=sequence.announce_window_pages(),
        )
        self.tokens_left -= count
        self.scored_left -= len(scored)
        self.work_left -= self._sizer.work(start, count)
        sequence.computed += count
        sequence.samples_in_flight += count == gap
        sequence.unscored = sequence.unscored[len(scored) :]
        return count

    def add_drafts(self, proposal: Proposal) -> None:
        """Extends a sequence's decode by a proposal. The pages for the drafts are already allocated."""
        sequence, prefill = proposal.sequence, proposal.prefill
        chunk = self.chunks[sequence.id]
        self.chunks[sequence.id] = replace(
            chunk,
            count=1 + proposal.draft_count,
            tokens=(sequence.tokens[-1], *proposal.tokens),
            new_pages=chunk.new_pages + sequence.announce_pages(),
            draft_count=proposal.draft_count,
            new_window_pages=chunk.new_window_pages + sequence.announce_window_pages(),
        )
        # The draft model is the smaller, so what the served one could prefill in a step is safe for it.
        prefill = (
            prefill if proposal.draft_count else prefill[: self._within_bounds(prefill.start, len(prefill))]
        )
        if prefill:
            tokens = tuple(sequence.tokens[prefill.start : prefill.stop])
            self.draft_chunks.append(
                Chunk(
                    sequence.id, prefill.start, len(prefill), tokens, (), bool(proposal.draft_count), range(0)
                )
            )
            sequence.drafted = prefill.stop

    def affordable(self, sequence: Sequence) -> int:
        """Returns how much of a prefill fits the rest of the step."""
        if self._limits.whole_prompts:
            return sequence.gap
        count = self._within_bounds(sequence.computed, sequence.gap)
        if sequence.snapshots_due:
            count = min(count, sequence.snapshots_due[-1] - sequence.computed)
        if len(sequence.unscored) > self.scored_left:
            count = min(count, sequence.unscored.start + self.scored_left - sequence.computed)
        return self._through_tiles(sequence, count) if sequence.request.tiles else count

    def _through_tiles(self, sequence: Sequence, count: int) -> int:
        """Encodes a chunk's tiles while the step has time, and ends the chunk at any that is left."""
        assert self._limits.tower is not None
        start = sequence.computed
        for tile in sequence.tiles_within(start, start + count):
            if self._limits.tower.whole_tiles:
                if tile.start > start:
                    return tile.start - start
                return tile.end - start if self._encode(sequence, tile) else 0
            if not self._encode(sequence, tile):
                count = max(tile.start - start, 0)
                break
        return self._within_bounds(start, count)

    def _encode(self, sequence: Sequence, tile: Tile) -> bool:
        """Returns whether a tile is encoded in time for this step. One that is due always gets a block."""
        assert self._encodings is not None
        has_worked = False
        while not self._encodings.use(sequence, tile):
            is_waiting = tile.start <= sequence.computed and not has_worked
            if self.work_left <= 0 and not is_waiting:
                return False
            if (work := self._encodings.next_block(sequence, tile)) is None:
                return False
            self.work_left -= self._sizer.as_prefill_work(work)
            has_worked = True
        return True

    def _within_bounds(self, start: int, wanted: int) -> int:
        # The largest count for which count * (start + count) is within the bound.
        by_depth = (math.isqrt(start * start + 4 * self._limits.max_chunk_pairs) - start) // 2
        by_time = max(self._sizer.tokens_within(start, self.work_left), LEAST_CHUNK_TOKENS)
        return math.ceil(min(wanted, max(self.tokens_left, 0), max(by_depth, 1), by_time))
