"""The model's own log-probabilities, over every row of its output, padding included."""

from collections.abc import Sequence
from types import ModuleType

from mlxserve.core.request import Logprob
from mlxserve.ops.base import Tensor


class PendingLogprobs:
    """Built with a step's graph, and read once it has run."""

    def __init__(
        self, xp: ModuleType, logits: Tensor, targets: Tensor, top_counts: Sequence[int], vocab_size: int
    ) -> None:
        self._top_counts = top_counts
        logits = logits.astype(xp.float32)
        shifted = logits - logits.max(axis=-1, keepdims=True)
        log_total = xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
        self._tokens = targets[:, None]
        if width := min(max(top_counts), vocab_size):
            # Padding rows count in the total, but have no token to show.
            top = xp.argpartition(shifted[:, :vocab_size], vocab_size - width, axis=-1)[
                :, vocab_size - width :
            ]
            self._tokens = xp.concatenate([self._tokens, top.astype(xp.int32)], axis=-1)
        self._values = xp.take_along_axis(shifted, self._tokens, axis=-1) - log_total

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
