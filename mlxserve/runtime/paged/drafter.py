"""Makes drafts on the device, with a small model or with the served model's own MTP head."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, overload

import numpy as np
from numpy.typing import NDArray

from mlxserve.core.step import Step
from mlxserve.models.decoder import Decoder
from mlxserve.models.mtp import MtpHead
from mlxserve.ops.base import Cache, LayerCache, Ops, Span, Tensor
from mlxserve.runtime.paged.images import MropePositions
from mlxserve.runtime.paged.pools import KvPool, StatePool, layer_caches

# A BPE vocabulary begins with its commonest tokens, and reading the whole output head is most of a draft's
# cost. The whole is still used for a reply that has many later tokens, as Chinese text has.
COMMON_TOKENS = 65536
_MOST_RARE_SHARE, _RARE_LEARNING_RATE = 0.1, 1 / 16


class Member(Protocol):
    """Gives what a drafter needs to know of a sequence in the batch."""

    pages: NDArray[np.int32]
    mrope: MropePositions | None


class PendingDrafts(Sequence[int]):
    """Names one sequence's drafts among `tokens`, and waits for the device only when one is read."""

    def __init__(self, tokens: Tensor, rows: list[int]) -> None:
        self.tokens, self.rows = tokens, rows

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        tokens: list[int] = self.tokens.tolist()
        return [tokens[row] for row in self.rows][index]


class _Wanted(NamedTuple):
    """Asks for drafts after a sequence's last known token, which is at `position`."""

    sequence_id: int
    position: int
    draft_count: int
    pages: NDArray[np.int32]
    mrope: MropePositions | None
    """An MTP head's KV has these positions. A draft model reads an image's tokens as text."""


class Drafter(ABC):
    """Drafts one token for all sequences in each pass, and feeds it to the next pass on the device.

    No pass waits for another. Only the first of a round may write to a pool, so none makes MLX copy one.

    It drafts greedily. Drawing with the number that will draw the real token is accepted less often, because
    the sampler's intervals move with any difference between the two distributions.
    """

    def __init__(self, ops: Ops, caches: Sequence[Cache], vocab_size: int) -> None:
        self._ops, self._caches, self._vocab_size = ops, caches, vocab_size

    @abstractmethod
    def draft(self, step: Step, members: Mapping[int, Member]) -> dict[int, PendingDrafts]:
        """Return the drafts that the step's chunks lack, by sequence id. Call this for every step."""

    @abstractmethod
    def _advance(self, wanted: Sequence[_Wanted], ahead: int, tokens: Tensor, states: Tensor) -> Tensor:
        """Return the states after each sequence's draft number `ahead`, which counts from 1."""

    @abstractmethod
    def _logits(self, wanted: Sequence[_Wanted], states: Tensor) -> Tensor: ...

    def _chain(self, wanted: Sequence[_Wanted], states: Tensor) -> dict[int, PendingDrafts]:
        """Draft from the states after the known tokens. Those that want most come first in `wanted`."""
        passes: list[Tensor] = []
        for ahead in range(wanted[0].draft_count):
            active = [each for each in wanted if each.draft_count > ahead]
            if ahead:
                states = self._advance(active, ahead, passes[-1][: len(active)], states[: len(active)])
            logits = self._logits(active, states)[:, : self._vocab_size]
            passes.append(self._ops.xp.argmax(logits, axis=-1).astype(self._ops.xp.int32))
            self._ops.submit(passes[-1:], self._caches)
        tokens = self._ops.xp.concatenate(passes)
        first_rows = list(itertools.accumulate(map(len, passes), initial=0))
        return {
            each.sequence_id: PendingDrafts(tokens, [row + index for row in first_rows[: each.draft_count]])
            for index, each in enumerate(wanted)
        }


def _wanted(step: Step, members: Mapping[int, Member]) -> list[_Wanted]:
    chunks = sorted((each for each in step.chunks if each.lacks_drafts), key=lambda each: -each.draft_count)
    return [
        _Wanted(each.sequence_id, each.start, each.draft_count, member.pages, member.mrope)
        for each in chunks
        for member in [members[each.sequence_id]]
    ]


class ModelDrafter(Drafter):
    """Runs a draft model, whose pool has the same page numbers as the served model's."""

    def __init__(self, model: Decoder, pool: KvPool, vocab_size: int) -> None:
        self.pool, self._model = pool, model
        self._states = StatePool(model.ops, model.stack.state_shapes)
        super().__init__(model.ops, layer_caches(model.stack, pool.caches, self._states), vocab_size)

    def draft(self, step: Step, members: Mapping[int, Member]) -> dict[int, PendingDrafts]:
        self._states.update(step.ended, [start.sequence_id for start in step.started])
        if not step.draft_chunks:
            return {}
        xp, slots = self._ops.xp, self._states.slots
        chunks = sorted(step.draft_chunks, key=lambda chunk: chunk.count)
        spans = [
            Span(c.start, c.count, members[c.sequence_id].pages, slots.get(c.sequence_id)) for c in chunks
        ]
        tokens = xp.array([token for chunk in chunks for token in chunk.tokens or ()], xp.int32)
        hidden = self._model.hidden_states(tokens, self._caches, spans)
        if not (wanted := _wanted(step, members)):
            self._ops.submit((), self._caches)
            return {}
        ends = itertools.accumulate(chunk.count for chunk in chunks)
        last_rows = {chunk.sequence_id: end - 1 for chunk, end in zip(chunks, ends, strict=True)}
        # The drafts are forgotten. The next round's first pass takes in those that were accepted.
        with self._states.rewinding([each.sequence_id for each in wanted if each.draft_count > 1]):
            return self._chain(wanted, hidden[xp.array([last_rows[each.sequence_id] for each in wanted])])

    def _advance(self, wanted: Sequence[_Wanted], ahead: int, tokens: Tensor, states: Tensor) -> Tensor:
        slots = self._states.slots
        spans = [
            Span(each.position + ahead, 1, each.pages, slots.get(each.sequence_id), unstored=ahead)
            for each in wanted
        ]
        return self._model.hidden_states(tokens, self._caches, spans)

    def _logits(self, wanted: Sequence[_Wanted], states: Tensor) -> Tensor:
        return self._model.logits(states)


@dataclass(slots=True)
class _Resume:
    """Holds what an MTP head goes on from: its input at the position that gave a sequence's last token."""

    inputs: Tensor = None
    row: int = 0
    rare_share: float = 0
    """Of the reply's recent tokens, those beyond COMMON_TOKENS."""


class MtpDrafter(Drafter):
    """Runs an MTP head, whose KV is one more layer of the served model's pages.

    Every step stores that KV for all its positions, so the prefix cache, snapshots and the disk hold it too.
    A position's KV depends on the token after it. Where a prompt leaves a cached one, one position therefore
    keeps the old token, which can only cost a draft.
    """

    def __init__(self, head: MtpHead, cache: LayerCache, vocab_size: int) -> None:
        model = head.model
        super().__init__(model.ops, [cache], vocab_size)
        self.cache, self._head = cache, head
        self._common_head = model.ops.first_outputs(model.lm_head, min(COMMON_TOKENS, model.lm_head.outputs))
        self._resumes: dict[int, _Resume] = {}

    def store(self, hidden: Tensor, next_tokens: Tensor, spans: Sequence[Span]) -> Tensor:
        """Store the head's KV for a step's rows, and return its inputs for them."""
        inputs = self._head.inputs(self._head.model.final_states(hidden), next_tokens)
        self._head.store_kv(inputs, self.cache, spans)
        return inputs

    def note_tokens(self, sequence_id: int, tokens: Sequence[int], inputs: Tensor, first_row: int) -> None:
        """Record a sequence's new tokens. `inputs` has a row for each of them, from `first_row` on."""
        resume = self._resumes.setdefault(sequence_id, _Resume())
        resume.inputs, resume.row = inputs, first_row + len(tokens) - 1
        for token in tokens:
            resume.rare_share += _RARE_LEARNING_RATE * ((token >= COMMON_TOKENS) - resume.rare_share)

    def draft(self, step: Step, members: Mapping[int, Member]) -> dict[int, PendingDrafts]:
        for sequence_id in step.ended:
            self._resumes.pop(sequence_id, None)
        if not (wanted := _wanted(step, members)):
            return {}
        resumes = [self._resumes[each.sequence_id] for each in wanted]
        inputs = self._ops.xp.concatenate([each.inputs[each.row : each.row + 1] for each in resumes])
        return self._chain(wanted, self._states(wanted, 0, inputs))

    def _advance(self, wanted: Sequence[_Wanted], ahead: int, tokens: Tensor, states: Tensor) -> Tensor:
        return self._states(wanted, ahead, self._head.inputs(states, tokens))

    def _states(self, wanted: Sequence[_Wanted], ahead: int, inputs: Tensor) -> Tensor:
        spans = [
            Span(
                start,
                1,
                each.pages,
                unstored=ahead + 1,
                rope_positions=each.mrope.of(start, 1) if each.mrope else None,
            )
            for each in wanted
            for start in [each.position - 1 + ahead]
        ]
        return self._head.final_states(inputs, self.cache, spans)

    def _logits(self, wanted: Sequence[_Wanted], states: Tensor) -> Tensor:
        is_rare = any(self._resumes[each.sequence_id].rare_share > _MOST_RARE_SHARE for each in wanted)
        return self._ops.linear(states, self._head.model.lm_head if is_rare else self._common_head)
