"""Runs steps on our own models, as one flat batch over the paged pool."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from types import ModuleType

import numpy as np

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.checkpoint.text.embedding import Pooling
from mlxserve.core.step import Chunk, Start, Step, StepResult
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import Cache, Span, Tensor
from mlxserve.runtime.paged.drafter import Drafter
from mlxserve.runtime.paged.pools import KvPool, StatePool
from mlxserve.runtime.paged.store import PagedStore
from mlxserve.runtime.pending_step import PendingStep
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.runtime.sampling.logprobs import PendingLogprobs
from mlxserve.runtime.sampling.sampler import LogitRows, SamplerState, sample
from mlxserve.runtime.sampling.token_rules import RuleMasks


class PooledStates:
    """Makes an embedding, as a weighted sum over the positions of one prompt."""

    def __init__(self, xp: ModuleType, pooling: Pooling, prompt_tokens: int) -> None:
        self._xp = xp
        positions = np.arange(1, prompt_tokens + 1, dtype=np.float64)
        self._weights = {
            "lasttoken": positions == prompt_tokens,
            "cls": positions == 1,
            "mean": np.full(prompt_tokens, 1 / prompt_tokens),
            "mean_sqrt_len_tokens": np.full(prompt_tokens, prompt_tokens**-0.5),
            "weightedmean": positions / positions.sum(),
        }[pooling].astype(np.float32)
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

    def __init__(self, sampler: SamplerState, pooled: PooledStates | None) -> None:
        self.pooled = pooled
        self.sampler = sampler
        self.request = sampler.request
        self.pages = np.empty(0, np.int32)
        self.computed_tokens = 0
        """This is counted only for a model with states."""


class PagedRunner:
    """Runs the scheduler's steps on our own decoder, and samples their tokens.

    `launch` builds a step and starts it, and `collect` reads its result. On MLX the next step is built in
    between, while the device works.
    """

    def __init__(
        self, model: Decoder, pool: KvPool, text: TextAssets, drafter: Drafter | None = None
    ) -> None:
        self._model = model
        self._ops = model.ops
        self._xp = model.ops.xp
        self._pool = pool
        self._drafter = drafter
        self._pools = [pool, drafter.pool] if drafter else [pool]
        self._states = StatePool(model.ops, model.stack.state_shapes)
        paged, recurrent = iter(pool.caches), iter(self._states.layers)
        self._caches: list[Cache] = [
            next(paged) if layer.spec else next(recurrent) for layer in model.stack.layers
        ]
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
        launch = PendingStep()
        self.store.reserve(step.pool_pages)
        for sequence_id in step.ended:
            del self._members[sequence_id]
        for start in step.started:
            self._members[start.sequence_id] = self._join(start)
        for chunk in step.chunks:
            if chunk.new_pages:
                member = self._members[chunk.sequence_id]
                member.pages = np.concatenate([member.pages, np.array(chunk.new_pages, np.int32)])
        self._start_states(step)
        chunks = self._with_drafts(step) if step.draft_chunks else step.chunks
        self._build(launch, sorted(chunks, key=lambda chunk: chunk.count))
        # The step before must let go of the pool first, or this one's writes would copy it.
        self._ops.wait()
        if self._launches:
            self._launches[-1].note_end()
        self._ops.submit(launch.tensors, self._caches)
        self._launches.append(launch)

    def collect(self) -> StepResult:
        launch = self._launches.popleft()
        if launch.tokens is None and launch.ended_at is None:  # there is nothing to read, but it is timed
            self._ops.wait()
        result = launch.read(self._ended_at)
        self._ended_at = launch.note_end()
        return result

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        for pool in self._pools:
            pool.shrink(pages, moves)
        for member in self._members.values():
            member.pages = np.array([moves.get(page, page) for page in member.pages.tolist()], np.int32)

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
            member.computed_tokens += chunk.count

    def _unfinished_page(self, sequence_id: int) -> int | None:
        member = self._members[sequence_id]
        index, filled_tokens = divmod(member.computed_tokens, self._pool.page_tokens)
        return int(member.pages[index]) if filled_tokens else None

    def _with_drafts(self, step: Step) -> list[Chunk]:
        assert self._drafter is not None
        counts = {chunk.sequence_id: chunk.draft_count for chunk in step.chunks}
        pages = {sequence_id: self._members[sequence_id].pages for sequence_id in counts}
        drafts = self._drafter.propose(step.draft_chunks, counts, pages)
        return [
            replace(chunk, tokens=(*(chunk.tokens or ()), *drafts.get(chunk.sequence_id, ())))
            for chunk in step.chunks
        ]

    def _join(self, start: Start) -> _Member:
        request = start.request
        matcher = None if request.grammar is None else self.grammars.matcher(request.grammar, start.generated)
        return _Member(
            SamplerState(self._xp, self._vocab_size, request, start.generated, matcher, self._masks),
            PooledStates(self._xp, self._pooling, len(request.prompt)) if request.embeds else None,
        )

    def _build(self, launch: PendingStep, chunks: Sequence[Chunk]) -> None:
        members, slots = self._members, self._states.slots
        spans = [
            Span(chunk.start, chunk.count, members[chunk.sequence_id].pages, slots.get(chunk.sequence_id))
            for chunk in chunks
        ]
        hidden = self._model.hidden_states(self._input_tokens(chunks), self._caches, spans)
        placed = list(zip(chunks, accumulate(chunk.count for chunk in chunks), strict=True))
        self._score_prompts(launch, hidden, [(chunk, end) for chunk, end in placed if chunk.scored])
        self._embed(launch, hidden, placed)
        sampled = [
            (chunk, end) for chunk, end in placed if chunk.samples and not members[chunk.sequence_id].pooled
        ]
        self._sample(launch, hidden, sampled)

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

    def _input_tokens(self, chunks: Sequence[Chunk]) -> Tensor:
        """Tokens that the step before is still sampling are picked from its output, on the device."""
        xp = self._xp
        if all(chunk.tokens is not None for chunk in chunks):
            return xp.array([token for chunk in chunks for token in chunk.tokens or ()], xp.int32)
        previous = self._launches[-1]
        assert previous.tokens is not None
        row_of = {owner: row for row, owner in enumerate(previous.sampled)}
        known: list[int] = []
        picks: list[int] = []
        for chunk in chunks:
            if chunk.tokens is None:
                picks.append(row_of[chunk.sequence_id])
            else:
                picks += range(len(row_of) + len(known), len(row_of) + len(known) + chunk.count)
                known += chunk.tokens
        source = xp.concatenate([previous.tokens, xp.array(known, xp.int32)]) if known else previous.tokens
        return self._take(source, picks)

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

    def _sample(self, launch: PendingStep, hidden: Tensor, placed: list[tuple[Chunk, int]]) -> None:
        if not placed:
            return
        wanted: list[int] = []
        scored: list[int] = []
        top_counts: list[int] = []
        for chunk, end_row in placed:
            drafts = chunk.tokens[chunk.count - chunk.draft_count :] if chunk.tokens else ()
            launch.sampled[chunk.sequence_id] = rows = LogitRows(
                self._members[chunk.sequence_id].sampler, drafts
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
