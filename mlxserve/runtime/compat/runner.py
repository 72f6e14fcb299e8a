"""Runs steps on mlx-lm's models: decodes in padded batches, and each chunk of a prompt by itself."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.step import Chunk, Start, Step, StepResult
from mlxserve.ops.base import Ops, Tensor
from mlxserve.runtime.compat.batches import Batch, plan_joins, states
from mlxserve.runtime.compat.layout import leaves
from mlxserve.runtime.compat.model import CompatModel
from mlxserve.runtime.compat.store import PrivateStore, trim_window
from mlxserve.runtime.pending_step import PendingStep
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.runtime.sampling.logprobs import PendingLogprobs
from mlxserve.runtime.sampling.sampler import LogitRows, SamplerState, sample
from mlxserve.runtime.sampling.token_rules import RuleMasks


@dataclass(frozen=True)
class Batching:
    """Bounds the padding, in tokens: what all batches may have together, and what one join may add."""

    allowed_tokens: float = math.inf
    worth_tokens: float = math.inf


class CompatRunner:
    """Runs the scheduler's steps on a model whose sequences each have caches of their own."""

    window_store = None

    def __init__(
        self, model: CompatModel, store: PrivateStore, ops: Ops, text: TextAssets, batching: Batching | None
    ) -> None:
        """With no `batching`, sequences take turns."""
        self.store = store
        self.grammars = Grammars(text)
        self._model = model
        self._ops = ops
        self._batching = batching
        self._vocab_size = text.vocab_size
        self._masks = RuleMasks(ops.xp, self._vocab_size, text.token_rules)
        self._samplers: dict[int, SamplerState] = {}
        self._launches: deque[PendingStep] = deque()
        self._ended_at = 0.0

    @property
    def overlaps(self) -> bool:
        return self._ops.lazy

    def launch(self, step: Step) -> None:
        launch, starts = PendingStep(), {start.sequence_id: start for start in step.started}
        for sequence_id in step.ended:
            del self._samplers[sequence_id]
        self._assign_pages(step.chunks, starts)
        decodes = {
            chunk.sequence_id: chunk
            for chunk in step.chunks
            if chunk.count == 1 and chunk.samples and chunk.sequence_id not in starts
        }
        batches = self._regroup(decodes)
        owners = [sequence_id for batch in batches for sequence_id in batch.lengths]
        sampled = [self._decode(batch, decodes) for batch in batches]
        scored: list[tuple[Chunk, mx.array]] = []
        # In order, since one may start from pages that an earlier one fills.
        for chunk in (chunk for chunk in step.chunks if chunk.sequence_id not in decodes):
            if start := starts.get(chunk.sequence_id):
                self._admit(start, chunk)
            batches.append(batch := self.store.isolate(chunk.sequence_id))
            logits = self._prefill(batch, chunk)
            if chunk.scored:
                scored.append((chunk, logits[: len(chunk.scored)]))
            if chunk.samples:
                owners.append(chunk.sequence_id)
                sampled.append(logits[-1:])
        self._score(launch, scored)
        self._sample(launch, owners, sampled)
        self._submit(launch, batches)

    def collect(self) -> StepResult:
        launch = self._launches.popleft()
        if launch.tokens is None and launch.ended_at is None:
            mx.synchronize()
        result = launch.read(self._ended_at)
        self._ended_at = launch.note_end()
        return result

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        mx.clear_cache()
        self.store.shrink(pages, moves)

    def _assign_pages(self, chunks: Sequence[Chunk], starts: Mapping[int, Start]) -> None:
        """Drops what each fresh page held, since its memory now pays for a sequence's own caches."""
        for chunk in chunks:
            if start := starts.get(chunk.sequence_id):
                fresh = chunk.new_pages[chunk.start // self.store.page_tokens :]
                self.store.discard(fresh + start.spare_pages)
            else:
                self.store.add_pages(chunk.sequence_id, chunk.new_pages)

    def _admit(self, start: Start, chunk: Chunk) -> None:
        request = start.request
        matcher = None if request.grammar is None else self.grammars.matcher(request.grammar, start.generated)
        sampler = SamplerState(self._ops.xp, self._vocab_size, request, start.generated, matcher, self._masks)
        self._samplers[start.sequence_id] = sampler
        self.store.admit(start.sequence_id, chunk.start, chunk.new_pages, start.snapshot)

    def _regroup(self, decodes: Mapping[int, Chunk]) -> list[Batch]:
        """Returns the batches that decode. One advances as a whole, so whoever skips this step leaves it."""
        for sequence_id in self.store.batches.keys() - decodes.keys():
            self.store.isolate(sequence_id)
        batches = list(dict.fromkeys(self.store.batches[sequence_id] for sequence_id in decodes))
        if self._batching is None:
            return batches
        groups = plan_joins(batches, self._batching.allowed_tokens, self._batching.worth_tokens)
        for first, *others in groups:
            if others:
                first.merge_in(others)
                self.store.batches |= dict.fromkeys(first.lengths, first)
        return [group[0] for group in groups]

    def _decode(self, batch: Batch, decodes: Mapping[int, Chunk]) -> mx.array:
        known = {id_: tokens[0] for id_ in batch.lengths if (tokens := decodes[id_].tokens)}
        inputs = mx.array([known.get(id_, 0) for id_ in batch.lengths], mx.int32)
        if len(known) < len(batch.lengths):  # the step before is still sampling the others
            previous = self._launches[-1]
            assert previous.tokens is not None
            row_of = {owner: row for row, owner in enumerate(previous.sampled)}
            pending = previous.tokens[mx.array([row_of.get(id_, 0) for id_ in batch.lengths])]
            inputs = mx.where(mx.array([id_ in known for id_ in batch.lengths]), inputs, pending)
        batch.advance(1)
        return self._model.logits(inputs[:, None], batch.caches)

    def _prefill(self, batch: Batch, chunk: Chunk) -> mx.array:
        """Computes a chunk, and returns the logits from its first scored position on, or else of its last."""
        rows = chunk.start + chunk.count - chunk.scored.start if chunk.scored else 1
        logits = self._model.logits(mx.array([list(chunk.tokens or ())], mx.int32), batch.caches, rows)
        batch.advance(chunk.count)
        for cache in leaves(batch.caches):
            trim_window(cache)
        return logits

    def _joined(self, logits: list[mx.array]) -> Tensor:
        joined = mx.concatenate(logits) if len(logits) > 1 else logits[0]
        return joined if self._ops.lazy else np.asarray(joined.astype(mx.float32))

    def _score(self, launch: PendingStep, scored: list[tuple[Chunk, mx.array]]) -> None:
        targets: list[int] = []
        top_counts: list[int] = []
        for chunk, _ in scored:
            request = self._samplers[chunk.sequence_id].request
            targets += request.prompt[chunk.scored.start + 1 : chunk.scored.stop + 1]
            top_counts += [request.prompt_logprobs or 0] * len(chunk.scored)
            launch.prompt_logprob_owners += [chunk.sequence_id] * len(chunk.scored)
        if scored:
            xp, logits = self._ops.xp, self._joined([each for _, each in scored])
            tokens = xp.array(targets, xp.int32)
            launch.prompt_logprobs = PendingLogprobs(xp, logits, tokens, top_counts, self._vocab_size)

    def _sample(self, launch: PendingStep, owners: list[int], sampled: list[mx.array]) -> None:
        if not owners:
            return
        xp, logits = self._ops.xp, self._joined(sampled)
        samplers = [self._samplers[owner] for owner in owners]
        launch.sampled = dict(zip(owners, map(LogitRows, samplers), strict=True))
        launch.tokens = sample(self._ops, logits[:, : self._vocab_size], list(launch.sampled.values()))
        launch.failures |= {id_: why for id_ in owners if (why := self._samplers[id_].failure)}
        wanted = {row: n for row, each in enumerate(samplers) if (n := each.request.logprobs) is not None}
        if wanted:
            rows = xp.array(list(wanted))
            launch.logprobs = PendingLogprobs(
                xp, logits[rows], launch.tokens[rows], list(wanted.values()), self._vocab_size
            )

    def _submit(self, launch: PendingStep, batches: list[Batch]) -> None:
        written = [states(batch.caches) for batch in batches]
        if self._ops.lazy:
            # The step before must let go of the caches first, or this one's writes would copy them.
            mx.synchronize()
            if self._launches:
                self._launches[-1].note_end()
            mx.async_eval(launch.tensors, written)
        else:
            mx.eval(written)
        self._launches.append(launch)
