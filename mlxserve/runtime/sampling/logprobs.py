"""Computes the model's own log-probabilities, over every row of its output, padding included."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from mlxserve.core.request import Logprob
from mlxserve.ops.base import Tensor


class PendingLogprobs:
    """Holds logprobs that are built with a step's graph, and read once it has run."""

    def __init__(
        self, xp: ModuleType, logits: Tensor, targets: Tensor, top_counts: Sequence[int], vocab_size: int
    ) -> None:
        self._top_counts = top_counts
        width = min(max(top_counts), vocab_size)
        # NumPy goes a row at a time, so that scratch does not grow with the batch.
        rows = [slice(row, row + 1) for row in range(len(top_counts))] if xp is np else [slice(None)]
        tokens, values = zip(
            *(_score(xp, logits[r], targets[r], width, vocab_size) for r in rows), strict=True
        )
        self._tokens, self._values = xp.concatenate(list(tokens)), xp.concatenate(list(values))

    @property
    def tensors(self) -> list[Tensor]:
        return [self._tokens, self._values]

    def read(self) -> list[Logprob]:
        logprobs = []
        for tokens, values, count in zip(
            self._tokens.tolist(), self._values.tolist(), self._top_counts, strict=True
        ):
            top = sorted(zip(tokens[1:], values[1:], strict=True), key=lambda entry: (-entry[1], entry[0]))
            logprobs.append(Logprob(values[0], tuple(top[:count])))
        return logprobs


def _score(
    xp: ModuleType, logits: Tensor, targets: Tensor, width: int, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Return each row's target and then its `width` likeliest tokens, and the logprobs of those."""
    logits = logits.astype(xp.float32)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    log_total = xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
    tokens = targets[:, None]
    if width:
        # Padding rows count in the total, but have no token to show.
        top = xp.argpartition(shifted[:, :vocab_size], vocab_size - width, axis=-1)[:, vocab_size - width :]
        tokens = xp.concatenate([tokens, top.astype(xp.int32)], axis=-1)
    return tokens, xp.take_along_axis(shifted, tokens, axis=-1) - log_total
