"""Chooses each row's next token by its own request's rules.

Written once over `xp`: with MLX it stays on the device and never waits for it, and with NumPy it runs on
the CPU kernels' output. The order is bias, penalties, masks, temperature, top-k, top-p, min-p.
"""

import hashlib
import math
import secrets
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from mlxserve.core.request import Request
from mlxserve.ops.base import Ops, Tensor
from mlxserve.runtime.draw import pick
from mlxserve.runtime.grammar import Matcher

# One bit short of float32's, so that a draw times the total still rounds to less than the total.
_DRAW_BITS = 23


class SamplerState:
    """What one sequence carries from token to token."""

    def __init__(
        self,
        xp: ModuleType,
        vocab_size: int,
        request: Request,
        generated: Sequence[int],
        matcher: Matcher | None,
    ) -> None:
        self.request = request
        self.sampling = sampling = request.sampling
        self.matcher = matcher
        self._xp = xp
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._sampled = len(generated)

        def dense(values: dict[int, float]) -> Tensor:
            vector = np.zeros(vocab_size, np.float32)
            vector[list(values)] = list(values.values())
            return xp.array(vector)

        self._bias = dense(dict(sampling.logit_bias)) if sampling.logit_bias else None
        self._stop_mask = self._in_prompt = self._counts = None
        if request.min_tokens > len(generated):
            stops = (token for token in request.stop_token_ids if token < vocab_size)
            self._stop_mask = dense(dict.fromkeys(stops, -math.inf))
        if sampling.repetition_penalty != 1:
            self._in_prompt = dense(dict.fromkeys(request.prompt, 1))
        if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.bincount(np.array(generated, np.int64), minlength=vocab_size)
            self._counts = xp.array(counts.astype(np.float32))

    @property
    def adjusts(self) -> bool:
        return any(part is not None for part in (self._bias, self._stop_mask, self._counts, self.matcher))

    def adjust(self, scores: Tensor) -> Tensor:
        xp, sampling = self._xp, self.sampling
        if self._bias is not None:
            scores = scores + self._bias
        if self._in_prompt is not None:
            penalty = sampling.repetition_penalty
            penalised = xp.where(scores > 0, scores / penalty, scores * penalty)
            scores = xp.where(self._in_prompt + self._counts > 0, penalised, scores)
        if self._counts is not None and (sampling.presence_penalty or sampling.frequency_penalty):
            scores = scores - sampling.frequency_penalty * self._counts
            scores = scores - sampling.presence_penalty * xp.minimum(self._counts, 1)
        if self._stop_mask is not None:
            scores = scores + self._stop_mask
        if self.matcher is not None:
            scores = xp.where(xp.array(self.matcher.allowed()), scores, -math.inf)
        return scores

    def draw(self) -> float:
        """Uniform in [0, 1), from the seed and the position alone: the batch and preemption play no part."""
        digest = hashlib.blake2b(f"{self._seed:x}:{self._sampled}".encode(), digest_size=4).digest()
        return math.ldexp(int.from_bytes(digest) >> (32 - _DRAW_BITS), -_DRAW_BITS)

    def record(self, tokens: Tensor, row: int) -> None:
        self._sampled += 1
        if self._sampled >= self.request.min_tokens:
            self._stop_mask = None
        if self._counts is not None:
            self._counts[tokens[row : row + 1]] += 1


def sample(ops: Ops, logits: Tensor, states: Sequence[SamplerState]) -> Tensor:
    """int32 tokens for [rows, vocab_size] logits."""
    xp = ops.xp
    if xp is np and len(states) > 1:
        # A row's temporaries then stay in the processor's cache, and scratch does not grow with the batch.
        return np.concatenate(
            [sample(ops, logits[row : row + 1], [state]) for row, state in enumerate(states)]
        )
    scores = logits
    if any(state.adjusts for state in states):
        scores = scores.astype(xp.float32)
        scores = xp.stack([state.adjust(scores[row]) for row, state in enumerate(states)])
    tokens = pick(ops, scores, [state.sampling for state in states], [state.draw() for state in states])
    for row, state in enumerate(states):
        state.record(tokens, row)
    return tokens
