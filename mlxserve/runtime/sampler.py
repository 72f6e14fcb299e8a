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

from mlxserve.core.request import Request, Sampling
from mlxserve.ops.base import Tensor
from mlxserve.runtime.grammar import Matcher

_GREEDY_BELOW = 1e-5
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


def sample(xp: ModuleType, logits: Tensor, states: Sequence[SamplerState]) -> Tensor:
    """int32 tokens for [rows, vocab_size] logits."""
    if xp is np and len(states) > 1:
        # A row's temporaries then stay in the processor's cache, and scratch does not grow with the batch.
        return np.concatenate(
            [sample(xp, logits[row : row + 1], [state]) for row, state in enumerate(states)]
        )
    scores = logits
    if any(state.adjusts for state in states):
        scores = scores.astype(xp.float32)
        scores = xp.stack([state.adjust(scores[row]) for row, state in enumerate(states)])
    random_rows = [row for row, state in enumerate(states) if state.sampling.temperature >= _GREEDY_BELOW]
    if len(random_rows) == len(states):
        tokens = _draw(xp, scores, states)
    else:
        tokens = xp.argmax(scores, axis=-1).astype(xp.int32)
        if random_rows:
            index = xp.array(random_rows)
            tokens[index] = _draw(xp, scores[index], [states[row] for row in random_rows])
    for row, state in enumerate(states):
        state.record(tokens, row)
    return tokens


def _column(xp: ModuleType, values: Sequence[float]) -> Tensor:
    return xp.array([[value] for value in values], xp.float32)


def _draw(xp: ModuleType, scores: Tensor, states: Sequence[SamplerState]) -> Tensor:
    rules = [state.sampling for state in states]
    scores = scores.astype(xp.float32)
    # The likeliest token gets weight 1, so min_p is a plain threshold.
    weights = xp.exp(
        (scores - scores.max(axis=-1, keepdims=True)) / _column(xp, [r.temperature for r in rules])
    )
    if any(rule.top_k or rule.top_p < 1 or rule.min_p for rule in rules):
        threshold = xp.maximum(_rank_threshold(xp, weights, rules), _column(xp, [r.min_p for r in rules]))
        weights = xp.where(weights >= threshold, weights, 0)
    # A parallel scan need not be monotonic, so tokens without weight are ruled out explicitly.
    running = xp.where(weights > 0, xp.cumsum(weights, axis=-1), 0)
    target = running.max(axis=-1, keepdims=True) * _column(xp, [state.draw() for state in states])
    return xp.argmax(running > target, axis=-1).astype(xp.int32)


def _rank_threshold(xp: ModuleType, weights: Tensor, rules: Sequence[Sampling]) -> Tensor:
    """The lowest weight that top-k and top-p keep in each row. Tokens that tie with it are kept too."""
    vocab_size = weights.shape[-1]
    ranked = [bool(rule.top_k or rule.top_p < 1) for rule in rules]
    if not any(ranked):
        return 0
    top_ks = [min(rule.top_k or vocab_size, vocab_size) for rule in rules]
    width = max(k for k, is_ranked in zip(top_ks, ranked, strict=True) if is_ranked)
    if width < vocab_size:
        weights = xp.partition(weights, vocab_size - width, axis=-1)[:, vocab_size - width :]
    best = xp.sort(weights, axis=-1)[:, ::-1]
    in_top_k = xp.array(np.arange(width, dtype=np.float32)) < _column(xp, top_ks)
    running = xp.cumsum(xp.where(in_top_k, best, 0), axis=-1)
    # A share above 1 is never reached, whatever the rounding.
    share = _column(xp, [rule.top_p if rule.top_p < 1 else 2 for rule in rules])
    kept = in_top_k & (running - best < share * running[:, -1:])
    return xp.where(kept, best, 1).min(axis=-1, keepdims=True) * _column(xp, ranked)
