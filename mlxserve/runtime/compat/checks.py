"""Tries at load what mlx-lm does not promise: that a model's caches can be batched, and put back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.core.errors import UserError
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.runtime.compat.batches import Batch
from mlxserve.runtime.compat.layout import Layout
from mlxserve.runtime.compat.library import brief
from mlxserve.runtime.compat.model import CompatModel
from mlxserve.runtime.compat.store import PrivateStore

_PROMPT_LENGTHS = (11, 3, 6)
_STEPS = 3
_PAGE_TOKENS = 8
# Of the logits' spread. Rounding differs with the shape of a batch, most of all in 16 bits or quantised.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 0.005, 0.1


@dataclass(frozen=True)
class CacheSupport:
    """Says why a model's caches cannot be batched, or reused. None means that they can."""

    cannot_batch: str | None
    cannot_reuse: str | None


class _Trial:
    """Decodes three short sequences from one text alone, and compares other ways of decoding them."""

    def __init__(self, model: CompatModel, layout: Layout, text: Sequence[int], is_exact: bool) -> None:
        self._model, self._layout = model, layout
        self._tolerance = _EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
        self._text = text
        self._expected = [self._decode_alone(self._prefill(id_)) for id_ in range(len(_PROMPT_LENGTHS))]
        if not all(mx.isfinite(mx.stack(each)).all().item() for each in self._expected):
            raise UserError(
                "The model's output is infinite or not a number. Either its weights are damaged, so download "
                "them again, or it overflows float16, so use --dtype bfloat16."
            )

    def batched(self) -> bool:
        """Tells whether the logits hold as two sequences join, then a third, and the longest leaves."""
        first, second, third = map(self._prefill, range(len(_PROMPT_LENGTHS)))
        first.merge_in([second])
        matches = self._decode(first)
        first.merge_in([third])
        matches += self._decode(first)
        lone = first.split_off(0)
        return all(matches + self._decode(first) + self._decode(lone))

    def restored(self) -> bool:
        """Tells whether the logits hold after a sequence's caches have been saved and restored."""
        length, state_bytes = _PROMPT_LENGTHS[0], self._layout.state_bytes
        store = PrivateStore(
            self._model, self._layout, SchedulerConfig(_PAGE_TOKENS, length, 1, length), state_bytes
        )
        pages, snapshot = (0, 1), (2, 3)[: 1 + bool(state_bytes)]
        store.admit(0, 0, pages, ())
        store.batches[0] = self._prefill(0)
        store.save(0, snapshot)
        store.vacate(0)
        store.admit(0, length, pages, snapshot)
        return all(self._decode(store.batches[0]))

    def _token(self, sequence_id: int, position: int) -> int:
        return self._text[(sequence_id * _PROMPT_LENGTHS[0] + position) % len(self._text)]

    def _prefill(self, sequence_id: int) -> Batch:
        length = _PROMPT_LENGTHS[sequence_id]
        batch = Batch(sequence_id, length, self._model.new_caches())
        tokens = [self._token(sequence_id, position) for position in range(length)]
        mx.eval(self._model.logits(mx.array([tokens]), batch.caches))
        return batch

    def _step(self, batch: Batch) -> mx.array:
        tokens = [[self._token(id_, length)] for id_, length in batch.lengths.items()]
        logits = self._model.logits(mx.array(tokens), batch.caches).astype(mx.float32)
        # A class may rule tokens out, as Phi-3-small's does.
        logits = mx.where(mx.isneginf(logits), 0, logits)
        batch.advance(1)
        mx.eval(logits)
        return logits

    def _decode_alone(self, batch: Batch) -> list[mx.array]:
        return [self._step(batch)[0] for _ in range(_STEPS)]

    def _decode(self, batch: Batch) -> list[bool]:
        expected = [self._expected[id_][n - _PROMPT_LENGTHS[id_]] for id_, n in batch.lengths.items()]
        return [
            bool(((row - wanted).std() <= self._tolerance * wanted.std()).item())
            for row, wanted in zip(self._step(batch), expected, strict=True)
        ]


def check_model(model: CompatModel, layout: Layout, text: Sequence[int], is_exact: bool) -> CacheSupport:
    """Finds what the model's caches support. `is_exact` says that all its arithmetic is float32."""
    trial = _Trial(model, layout, text, is_exact)
    if not layout.is_reusable:
        return CacheSupport(*["its cache is of a kind that only its own class knows"] * 2)
    return CacheSupport(
        _failure(trial.batched, "a batch gave other logits than its rows alone"),
        _failure(trial.restored, "a restored cache gave other logits"),
    )


def _failure(attempt: Callable[[], bool], mismatch: str) -> str | None:
    try:
        return None if attempt() else mismatch
    except Exception as error:  # a class that was not written for it may fail in any way
        return f"its class raised {brief(error)}"
