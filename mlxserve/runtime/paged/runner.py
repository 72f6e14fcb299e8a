"""Runs steps on our own models, as one flat batch over the paged pool."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.checkpoint.text.embedding import Pooling
from mlxserve.core.request import tiles_within
from mlxserve.core.step import Chunk, Start, Step, StepResult
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import Span, Tensor
from mlxserve.runtime.paged.drafter import Drafter, ModelDrafter, MtpDrafter, PendingDrafts
from mlxserve.runtime.paged.images import ImageEncoder, MropePositions
from mlxserve.runtime.paged.pools import KvPool, StatePool, layer_caches
from mlxserve.runtime.paged.store import PagedStore, PagedWindowStore
from mlxserve.runtime.pending_step import PendingStep
from mlxserve.runtime.pooling import pooling_weights
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.runtime.sampling.logprobs import PendingLogprobs
from mlxserve.runtime.sampling.sampler import LogitRows, SamplerState, sample
from mlxserve.runtime.sampling.token_rules import RuleMasks


class PooledStates:
    """Makes an embedding, as a weighted sum over the positions of one prompt."""

    def __init__(self, xp: ModuleType, pooling: Pooling, prompt_tokens: int) -> None:
        self._xp = xp
        self._weights = pooling_weights(pooling, prompt_tokens)
        self.total: Tensor = 0.0

    def positions_within(self, start: int, count: int) -> list[int]:
        """Returns those of a chunk's positions that have a weight."""
        positions: list[int] = (start + np.flatnonzero(self._weights[start : start + count])).tolist()
        return positions

    def add(self, positions: list[int], states: Tensor) -> None:
        weights = self._xp.array(self._weights[positions, None])
        self.total = self.total + (states.astype(self._xp.float32) * weights).sum(axis=0)


class _Member:
    """Holds what the runner knows of a sequence in the batch."""

    def __init__(
        self, sampler: SamplerState, pooled: PooledStates | None, mrope: MropePositions | None
    ) -> None:
        self.mrope = mrope
        self.pooled = pooled
        self.sampler = sampler
        self.request = sampler.request
        self.pages = np.empty(0, np.int32)
        self.window_pages: NDArray[np.int32] | None = None
        self.computed_tokens = 0
        """This is counted only for a model with states."""


def _extended(table: NDArray[np.int32] | None, pages: Sequence[int]) -> NDArray[np.int32]:
    added = np.array(pages, np.int32)
    return added if table is None else np.concatenate([table, added])


def _renumbered(table: NDArray[np.int32], moves: Mapping[int, int]) -> NDArray[np.int32]:
    return np.array([moves.get(page, page) for page in table.tolist()], np.int32)


class PagedRunner:
    """Runs the scheduler's steps on our own decoder, and samples their tokens.

    `launch` builds a step and starts it, and `collect` reads its result. On MLX the next step is built in
    between, while the device works.
    """

    def __init__(
        self,
        model: Decoder,
        pool: KvPool,
        text: TextAssets,
        drafter: Drafter | None = None,
        window_pool: KvPool | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        """Without a `window_pool`, any layers that have a window keep all their pages, in `pool`."""
        self._model = model
        self._ops = model.ops
        self._xp = model.ops.xp
        self._pool = pool
        self._drafter = drafter
        self._images = images
        self._mtp = drafter if isinstance(drafter, MtpDrafter) else None
        self._pools = [pool, drafter.pool] if isinstance(drafter, ModelDrafter) else [pool]
        self._states = StatePool(model.ops, model.stack.state_shapes)
        self._caches = layer_caches(
            model.stack, pool.caches, self._states, window_pool.caches if window_pool else ()
        )
        self.window_store = PagedWindowStore(window_pool, self._renumber_windows) if window_pool else None
        self._written = [*self._caches, self._mtp.cache] if self._mtp else self._caches
        self.store = PagedStore(self._pools, self._states, self._unfinished_page)
        self._vocab_size = text.vocab_size
        self._masks = RuleMasks(self._xp, self._vocab_size, text.token_rules)
        self._pooling = text.embedding.pooling
        self.grammars = Grammars(text)
        self._members: dict[int, _Member] = {}
        self._launches: deque[PendingStep] = deque()
        self._ended_at = 0.0

    @property
    def model(self) -> Decoder:
        return self._model

    @property
    def overlaps(self) -> bool:
        return self._ops.lazy

    def launch(self, step: Step) -> None:
        encoding_seconds = self._encode(step)
        launch = PendingStep(encoding_seconds=encoding_seconds)
        self.store.reserve(step.pool_pages)
        if self.window_store:
            self.window_store.reserve(step.window_pool_pages)
        for sequence_id in step.ended:
            del self._members[sequence_id]
        for start in step.started:
            self._members[start.sequence_id] = self._join(start)
        for chunk in step.chunks:
            member = self._members[chunk.sequence_id]
            if chunk.new_pages:
                member.pages = _extended(member.pages, chunk.new_pages)
            if chunk.new_window_pages:
                member.window_pages = _extended(member.window_pages, chunk.new_window_pages)
        self._start_states(step)
        if step.runs_drafter:  # the last round must let go of the pools, or this one's writes would copy them
            self._ops.wait()
        drafts = self._drafter.draft(step, self._members) if self._drafter else {}
        if chunks := sorted((chunk for chunk in step.chunks if chunk.count), key=lambda chunk: chunk.count):
            self._build(launch, chunks, drafts)
        if step.runs_drafter or not chunks:
            # The drafts still read an MTP head's KV. Its write is left for whatever needs it next.
            self._ops.submit(launch.tensors, self._caches)
        else:
            note_end = self._launches[-1].note_end if self._launches else lambda: None
            self._ops.submit_step(launch.tensors, self._written, note_end)
        self._launches.append(launch)

    def collect(self) -> StepResult:
        launch = self._launches.popleft()
        if launch.tokens is None and launch.ended_at is None:  # there is nothing to read, but it is timed
            self._ops.wait()
        result = launch.read(self._ended_at)
        self._ended_at = launch.note_end()
        if self._mtp:
            self._note_mtp_inputs(self._mtp, launch, result)
        return self._accept_drafts(launch, result) if self._states.layers else result

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        for pool in self._pools:
            pool.shrink(pages, moves)
        for member in self._members.values():
            member.pages = _renumbered(member.pages, moves)

    def _encode(self, step: Step) -> float:
        """Run the step's blocks of the vision tower on an idle device, and return their time."""
        if not (self._images and (step.encodings or step.evicted_encodings)):
            return 0
        self._ops.wait()
        if self._launches:
            self._launches[-1].note_end()
        began_at = time.perf_counter()
        self._images.run(step)
        return time.perf_counter() - began_at

    def _start_states(self, step: Step) -> None:
        if not self._states.layers:
            return
        self._states.update(step.ended, [start.sequence_id for start in step.started])
        snapshots = {start.sequence_id: start.snapshot for start in step.started}
        for chunk in step.chunks:
            member = self._members[chunk.sequence_id]
            if snapshot := snapshots.get(chunk.sequence_id):
                member.computed_tokens = chunk.start
                self.store.restore(chunk.sequence_id, snapshot)
            if chunk.start != member.computed_tokens:
                raise ValueError(
                    f"a state of {member.computed_tokens} tokens cannot go on from {chunk.start}"
                )
            member.computed_tokens += chunk.count - chunk.draft_count

    def _accept_drafts(self, launch: PendingStep, result: StepResult) -> StepResult:
        """Advance the states by the accepted drafts, and add the time that this takes to the step's."""
        counts = {id_: len(result.tokens[id_]) - 1 for id_, rows in launch.sampled.items() if rows.drafts}
        if not counts:
            return result
        self._states.accept(counts)
        for sequence_id, count in counts.items():
            self._members[sequence_id].computed_tokens += count
        return replace(result, seconds=result.seconds + time.perf_counter() - self._ended_at)

    def _note_mtp_inputs(self, mtp: MtpDrafter, launch: PendingStep, result: StepResult) -> None:
        first_row = 0
        for sequence_id, rows in launch.sampled.items():
            if sequence_id in self._members:  # a later step may have ended it
                mtp.note_tokens(sequence_id, result.tokens[sequence_id], launch.mtp_inputs, first_row)
            first_row += rows.count

    def _renumber_windows(self, moves: Mapping[int, int]) -> None:
        for member in self._members.values():
            if member.window_pages is not None:
                member.window_pages = _renumbered(member.window_pages, moves)

    def _unfinished_page(self, sequence_id: int) -> int | None:
        member = self._members[sequence_id]
        index, filled_tokens = divmod(member.computed_tokens, self._pool.page_tokens)
        return int(member.pages[index]) if filled_tokens else None

    def _join(self, start: Start) -> _Member:
        request = start.request
        matcher = None if request.grammar is None else self.grammars.matcher(request.grammar, start.generated)
        mrope = None
        if request.tiles and self._images and (sections := self._images.config.mrope_sections):
            mrope = MropePositions(
                request.tiles, sections, len(self._model.stack.specs[0].inverse_frequencies)
            )
        return _Member(
            SamplerState(self._xp, self._vocab_size, request, start.generated, matcher, self._masks),
            PooledStates(self._xp, self._pooling, len(request.prompt)) if request.embeds else None,
            mrope,
        )

    def _build(
        self, launch: PendingStep, chunks: Sequence[Chunk], drafts: Mapping[int, PendingDrafts]
    ) -> None:
        members, slots = self._members, self._states.slots
        spans = [
            Span(
                c.start,
                c.count,
                m.pages,
                slots.get(c.sequence_id),
                c.draft_count,
                window_pages=m.window_pages,
                rope_positions=m.mrope.of(c.start, c.count) if m.mrope else None,
            )
            for c in chunks
            for m in [members[c.sequence_id]]
        ]
        images = None
        if self._images and any(members[chunk.sequence_id].request.tiles for chunk in chunks):
            owned = [(members[chunk.sequence_id].request, chunk) for chunk in chunks]
            images, sees_ahead = self._images.rows(owned), self._images.config.sees_ahead
            # Where a tile's tokens see each other, the scheduler gives them a chunk of their own.
            spans = [
                replace(span, sees_ahead=sees_ahead)
                if tiles_within(request.tiles, span.start, span.start + 1)
                else span
                for span, (request, _) in zip(spans, owned, strict=True)
            ]
        hidden = self._model.hidden_states(self._input_tokens(chunks, drafts), self._caches, spans, images)
        placed = list(zip(chunks, accumulate(chunk.count for chunk in chunks), strict=True))
        self._score_prompts(launch, hidden, [(chunk, end) for chunk, end in placed if chunk.scored])
        self._embed(launch, hidden, placed)
        sampled = [
            (chunk, end) for chunk, end in placed if chunk.samples and not members[chunk.sequence_id].pooled
        ]
        sampled_rows = self._sample(launch, hidden, sampled, drafts)
        if self._mtp:
            inputs = self._mtp.store(hidden, self._next_tokens(launch, chunks), spans)
            launch.mtp_inputs = self._take(inputs, sampled_rows) if sampled_rows else None

    def _embed(self, launch: PendingStep, hidden: Tensor, placed: list[tuple[Chunk, int]]) -> None:
        finished = []
        for chunk, end_row in placed:
            if (pooled := self._members[chunk.sequence_id].pooled) is None:
                continue
            if positions := pooled.positions_within(chunk.start, chunk.count):
                rows = [end_row - chunk.count + position - chunk.start for position in positions]
                pooled.add(positions, self._model.final_states(self._take(hidden, rows)))
                launch.partial_embeddings.append(pooled.total)
            if chunk.samples:
                launch.embedding_owners.append(chunk.sequence_id)
                finished.append(pooled.total)
        if finished:
            launch.embeddings = self._xp.stack(finished)

    def _input_tokens(self, chunks: Sequence[Chunk], drafts: Mapping[int, PendingDrafts]) -> Tensor:
        """Drafts, and tokens that the step before is still sampling, are picked on the device."""
        source, rows = None, {sequence_id: each.rows for sequence_id, each in drafts.items()}
        if drafts:
            source = next(iter(drafts.values())).tokens
        elif any(chunk.tokens is None for chunk in chunks):
            previous = self._launches[-1]
            source, rows = previous.tokens, {owner: [row] for row, owner in enumerate(previous.sampled)}
        parts = [
            (chunk.tokens or (), rows[chunk.sequence_id] if len(chunk.tokens or ()) < chunk.count else ())
            for chunk in chunks
        ]
        return self._joined(source, parts)

    def _next_tokens(self, launch: PendingStep, chunks: Sequence[Chunk]) -> Tensor:
        """Return the token after each row. For a sampled row it is the sample, even if a draft differs."""
        parts: list[tuple[Sequence[int], Sequence[int]]] = []
        first_row = 0
        for chunk in chunks:
            later = (chunk.tokens or ())[1 : chunk.count - chunk.draft_count]
            if rows := launch.sampled.get(chunk.sequence_id):
                parts.append((later, range(first_row, first_row := first_row + rows.count)))
            else:
                parts.append(((*later, chunk.next_token), ()))
        return self._joined(launch.tokens, parts)

    def _joined(self, source: Tensor | None, parts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Tensor:
        """Return, for each part in turn, its known tokens and then its rows of `source`."""
        xp, known = self._xp, [token for tokens, _ in parts for token in tokens]
        if source is None:
            return xp.array(known, xp.int32)
        picks: list[int] = []
        first_known = len(source)
        for tokens, rows in parts:
            picks += (*range(first_known, first_known := first_known + len(tokens)), *rows)
        return self._take(xp.concatenate([source, xp.array(known, xp.int32)]) if known else source, picks)

    def _take(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor if rows == list(range(tensor.shape[0])) else tensor[self._xp.array(rows)]

    def _score_prompts(self, launch: PendingStep, hidden: Tensor, placed: list[tuple[Chunk, int]]) -> None:
        rows, targets, top_counts = [], [], []
        for chunk, end_row in placed:
            request = self._members[chunk.sequence_id].request
            for position in chunk.scored:
                rows.append(end_row - chunk.count + position - chunk.start)
                targets.append(request.prompt[position + 1])
                top_counts.append(request.prompt_logprobs or 0)
                launch.prompt_logprob_owners.append(chunk.sequence_id)
        if rows:
            logits, tokens = (
                self._model.logits(self._take(hidden, rows)),
                self._xp.array(targets, self._xp.int32),
            )
            launch.prompt_logprobs = PendingLogprobs(self._xp, logits, tokens, top_counts, self._vocab_size)

    def _sample(
        self,
        launch: PendingStep,
        hidden: Tensor,
        placed: list[tuple[Chunk, int]],
        drafts: Mapping[int, PendingDrafts],
    ) -> list[int]:
        """Add the choice of the chunks' tokens to the step, and return the rows that it samples."""
        if not placed:
            return []
        wanted: list[int] = []
        scored: list[int] = []
        top_counts: list[int] = []
        for chunk, end_row in placed:
            known = (chunk.tokens or ())[chunk.count - chunk.draft_count :]
            launch.sampled[chunk.sequence_id] = rows = LogitRows(
                self._members[chunk.sequence_id].sampler, drafts.get(chunk.sequence_id, known)
            )
            if (top_count := rows.state.request.logprobs) is not None:
                scored += range(len(wanted), len(wanted) + rows.count)
                top_counts += [top_count] * rows.count
            wanted += range(end_row - rows.count, end_row)
        logits = self._model.logits(self._take(hidden, wanted))
        launch.tokens = sample(self._ops, logits[:, : self._vocab_size], list(launch.sampled.values()))
        for sequence_id, rows in launch.sampled.items():
            if failure := rows.state.failure:
                launch.failures[sequence_id] = failure
        if scored:
            logits, tokens = self._take(logits, scored), self._take(launch.tokens, scored)
            launch.logprobs = PendingLogprobs(self._xp, logits, tokens, top_counts, self._vocab_size)
        return wanted
