"""Runs steps on our own models, as one flat batch over the paged pool."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mlxserve.checkpoint.text_assets import TextAssets
from mlxserve.core.step import Chunk, Start, Step, StepResult
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import Span, Tensor
from mlxserve.runtime.grammar import Grammars
from mlxserve.runtime.kv_pool import KvPool
from mlxserve.runtime.logprobs import PendingLogprobs
from mlxserve.runtime.sampler import SamplerState, sample


class _Member:
    """A sequence in the batch."""

    def __init__(self, sampler: SamplerState) -> None:
        self.sampler = sampler
        self.request = sampler.request
        self.pages = np.empty(0, np.int32)
        self.last_sample: tuple[Tensor, int] | None = None
        """The tokens of the step that last sampled for it, and its row there."""


@dataclass
class _Launch:
    """The outputs of a step, possibly still being computed. Each list names the sequence of every row."""

    tokens: Tensor | None = None
    token_owners: list[int] = field(default_factory=list)
    logprobs: PendingLogprobs | None = None
    logprob_owners: list[int] = field(default_factory=list)
    prompt_logprobs: PendingLogprobs | None = None
    prompt_logprob_owners: list[int] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        tensors = [] if self.tokens is None else [self.tokens]
        for pending in (self.logprobs, self.prompt_logprobs):
            tensors += pending.tensors if pending else []
        return tensors

    def read(self) -> StepResult:
        tokens = [] if self.tokens is None else self.tokens.tolist()
        result = StepResult(dict(zip(self.token_owners, tokens, strict=True)), failures=self.failures)
        if self.logprobs:
            result.logprobs.update(zip(self.logprob_owners, self.logprobs.read(), strict=True))
        if self.prompt_logprobs:
            for owner, logprob in zip(self.prompt_logprob_owners, self.prompt_logprobs.read(), strict=True):
                result.prompt_logprobs.setdefault(owner, []).append(logprob)
        return result


class PagedRunner:
    def __init__(self, model: Decoder, pool: KvPool, text: TextAssets) -> None:
        self._model = model
        self._ops = model.ops
        self._xp = model.ops.xp
        self._pool = pool
        self._vocab_size = text.vocab_size
        self._grammars = Grammars(text)
        self._members: dict[int, _Member] = {}
        self._launches: deque[_Launch] = deque()

    @property
    def overlaps(self) -> bool:
        return self._ops.lazy

    def launch(self, step: Step) -> None:
        self._pool.reserve(step.pool_pages)
        for sequence_id in step.ended:
            del self._members[sequence_id]
        for start in step.started:
            self._members[start.sequence_id] = self._join(start)
        launch = self._build(sorted(step.chunks, key=lambda chunk: chunk.count > 1))
        # The step before must let go of the pool first, or this one's writes would copy it.
        self._ops.wait()
        self._ops.submit(launch.tensors, self._pool.caches)
        self._launches.append(launch)

    def collect(self) -> StepResult:
        return self._launches.popleft().read()

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        self._pool.shrink(pages, moves)
        for member in self._members.values():
            member.pages = np.array([moves.get(page, page) for page in member.pages.tolist()], np.int32)

    def _join(self, start: Start) -> _Member:
        grammar = start.request.grammar
        matcher = None if grammar is None else self._grammars.matcher(grammar, start.generated)
        return _Member(SamplerState(self._xp, self._vocab_size, start.request, start.generated, matcher))

    def _build(self, chunks: Sequence[Chunk]) -> _Launch:
        spans, end_rows, rows = [], [], 0
        for chunk in chunks:
            member = self._members[chunk.sequence_id]
            if chunk.new_pages:
                member.pages = np.concatenate([member.pages, np.array(chunk.new_pages, np.int32)])
            spans.append(Span(chunk.start, chunk.count, member.pages))
            end_rows.append(rows := rows + chunk.count)
        plan = self._ops.plan(self._pool.spec, spans)
        hidden = self._model.hidden_states(self._input_tokens(chunks), self._pool.caches, plan)
        launch = _Launch()
        placed = list(zip(chunks, end_rows, strict=True))
        self._score_prompts(launch, hidden, [(chunk, end) for chunk, end in placed if chunk.scored])
        self._sample(launch, hidden, {chunk.sequence_id: end - 1 for chunk, end in placed if chunk.samples})
        return launch

    def _input_tokens(self, chunks: Sequence[Chunk]) -> Tensor:
        """Tokens that the step before is still sampling are picked from its output, on the device."""
        xp = self._xp
        if all(chunk.tokens is not None for chunk in chunks):
            return xp.array([token for chunk in chunks for token in chunk.tokens or ()], xp.int32)
        previous = self._launches[-1]
        assert previous.tokens is not None
        row_of = {owner: row for row, owner in enumerate(previous.token_owners)}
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

    def _score_prompts(self, launch: _Launch, hidden: Tensor, placed: list[tuple[Chunk, int]]) -> None:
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

    def _sample(self, launch: _Launch, hidden: Tensor, row_by_sequence: dict[int, int]) -> None:
        if not row_by_sequence:
            return
        launch.token_owners = list(row_by_sequence)
        members = [self._members[sequence_id] for sequence_id in row_by_sequence]
        logits = self._model.logits(self._take(hidden, list(row_by_sequence.values())))
        for member in members:
            if member.sampler.matcher and member.last_sample:
                # This waits for the step before, but only now that the model's graph is built.
                tokens, row = member.last_sample
                member.sampler.matcher.consume(tokens.tolist()[row])
        launch.tokens = sample(
            self._ops, logits[:, : self._vocab_size], [member.sampler for member in members]
        )
        rows, top_counts = [], []
        for row, (sequence_id, member) in enumerate(zip(row_by_sequence, members, strict=True)):
            member.last_sample = (launch.tokens, row)
            if member.sampler.matcher and (failure := member.sampler.matcher.failure):
                launch.failures[sequence_id] = failure
            if member.request.logprobs is not None:
                rows.append(row)
                top_counts.append(member.request.logprobs)
                launch.logprob_owners.append(sequence_id)
        if rows:
            logits, tokens = self._take(logits, rows), self._take(launch.tokens, rows)
            launch.logprobs = PendingLogprobs(self._xp, logits, tokens, top_counts, self._vocab_size)
