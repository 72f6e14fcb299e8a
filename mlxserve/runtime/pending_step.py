"""Holds the outputs of a step, which the device may still be computing."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from mlxserve.core.step import StepResult
from mlxserve.ops.base import Tensor
from mlxserve.runtime.sampling.logprobs import PendingLogprobs
from mlxserve.runtime.sampling.sampler import LogitRows

_NOT_A_NUMBER = (
    "The model's output for this request is not a number (NaN). If that recurs, the weights are damaged or "
    "overflow: download them again, or try --dtype float32."
)


@dataclass
class PendingStep:
    """Collects a step's tensors as a runner builds them, and reads them into a `StepResult` later."""

    began_at: float = field(default_factory=time.perf_counter)
    ended_at: float | None = None
    tokens: Tensor | None = None
    sampled: dict[int, LogitRows] = field(default_factory=dict)
    """By sequence id, in the order of the rows of `tokens`."""
    logprobs: PendingLogprobs | None = None
    """For every row of the sequences that want them."""
    prompt_logprobs: PendingLogprobs | None = None
    prompt_logprob_owners: list[int] = field(default_factory=list)
    embeddings: Tensor | None = None
    embedding_owners: list[int] = field(default_factory=list)
    partial_embeddings: list[Tensor] = field(default_factory=list)
    """These are computed with the step, or they would keep its hidden states alive."""
    mtp_inputs: Tensor | None = None
    """An MTP head's input for each row of `tokens`."""
    failures: dict[int, str] = field(default_factory=dict)
    encoding_seconds: float = 0

    @property
    def tensors(self) -> list[Tensor]:
        outputs = (self.tokens, self._peaks, self.embeddings, self.mtp_inputs)
        tensors = [tensor for tensor in outputs if tensor is not None]
        for pending in (self.logprobs, self.prompt_logprobs):
            tensors += pending.tensors if pending else []
        return tensors + self.partial_embeddings

    @property
    def _peaks(self) -> Tensor | None:
        return next((rows.peaks for rows in self.sampled.values()), None)

    def note_end(self) -> float:
        self.ended_at = self.ended_at or time.perf_counter()
        return self.ended_at

    def read(self, previous_ended_at: float) -> StepResult:
        """Waits for the device."""
        sampled = iter([] if self.tokens is None else self.tokens.tolist())
        peaks = iter([] if self._peaks is None else self._peaks.tolist())
        seconds = self.note_end() - max(self.began_at, previous_ended_at)
        result = StepResult({}, seconds, failures=self.failures, encoding_seconds=self.encoding_seconds)
        logprobs = iter(self.logprobs.read() if self.logprobs else [])
        for owner, rows in self.sampled.items():
            result.tokens[owner] = tokens = rows.settle([next(sampled) for _ in range(rows.count)])
            if rows.state.request.logprobs is not None:
                result.logprobs[owner] = [next(logprobs) for _ in range(rows.count)][: len(tokens)]
            if rows.drafts and (failure := rows.state.failure):
                result.failures[owner] = failure
            if not all(map(math.isfinite, [next(peaks) for _ in range(rows.count)][: len(tokens)])):
                result.failures[owner] = _NOT_A_NUMBER
        if self.embeddings is not None:
            for owner, state in zip(self.embedding_owners, np.array(self.embeddings), strict=True):
                result.tokens[owner], result.embeddings[owner] = [0], state.tobytes()
                if not np.isfinite(state).all():
                    result.failures[owner] = _NOT_A_NUMBER
        if self.prompt_logprobs:
            for owner, logprob in zip(self.prompt_logprob_owners, self.prompt_logprobs.read(), strict=True):
                result.prompt_logprobs.setdefault(owner, []).append(logprob)
                if math.isnan(logprob.value):
                    result.failures[owner] = _NOT_A_NUMBER
        return result
