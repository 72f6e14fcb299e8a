"""Picks each row's token from its scores: temperature, top-k, top-p, min-p and the rarer cut-offs, in order.

It is written once over `ops.xp`: with MLX it stays on the device and never waits for it.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mlxserve.core.request import Sampling
from mlxserve.ops.base import MAX_TOP_SCORES, Ops, Tensor

_GREEDY_BELOW = 1e-5
_SMALLEST_SHARE = 1e-37


class _Columns(NamedTuple):
    """Holds the rules and draws as [rows, 1] arrays."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    draw: Tensor


def pick(ops: Ops, scores: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> Tensor:
    """Return int32 tokens for [rows, vocab_size] scores. Each depends on its own rule and draw alone."""
    xp = ops.xp
    rows_by_way: dict[Callable[..., Tensor], list[int]] = {}
    for row, rule in enumerate(rules):
        if rule.temperature >= _GREEDY_BELOW:
            rows_by_way.setdefault(_way(rule), []).append(row)
    for way, rows in rows_by_way.items():
        if len(rows) == len(rules):
            return way(ops, scores, rules, draws)
    tokens = xp.argmax(scores, axis=-1).astype(xp.int32)
    for way, rows in rows_by_way.items():
        index = xp.array(rows)
        tokens[index] = way(ops, scores[index], [rules[row] for row in rows], [draws[row] for row in rows])
    return tokens


def _way(rule: Sampling) -> Callable[..., Tensor]:
    if not rule.top_k:
        return _draw_from_all
    return _draw_from_best if rule.top_k <= MAX_TOP_SCORES else _draw_from_many


def _draw_from_best(ops: Ops, scores: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> Tensor:
    """Looks at the best tokens alone, so a tie for the last of them ends there too."""
    xp, count = ops.xp, min(MAX_TOP_SCORES, scores.shape[-1])
    best, tokens = ops.top_scores(scores, count)
    columns = _columns(xp, rules, draws, count)
    weights = xp.exp((best - best[:, :1]) / columns.temperature)
    threshold = xp.maximum(_lowest_kept(xp, weights, columns), columns.min_p)
    places = _drawn(xp, _cut_further(xp, xp.where(weights >= threshold, weights, 0), rules), columns)
    return xp.take_along_axis(tokens, places[:, None], axis=-1)[:, 0]


def _draw_from_many(ops: Ops, scores: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> Tensor:
    """Serves a top-k that is too large for `top_scores`, by a sort."""
    xp, vocab_size = ops.xp, scores.shape[-1]
    columns = _columns(xp, rules, draws, vocab_size)
    best = weights = _weights(xp, scores, columns)
    if (width := max(rule.top_k for rule in rules)) < vocab_size:
        best = xp.partition(weights, vocab_size - width, axis=-1)[:, vocab_size - width :]
    threshold = xp.maximum(_lowest_kept(xp, xp.sort(best, axis=-1)[:, ::-1], columns), columns.min_p)
    weights = xp.where(weights >= threshold, weights, 0)
    return _drawn(xp, _cut_further(xp, weights, rules), columns).astype(xp.int32)


def _draw_from_all(ops: Ops, scores: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> Tensor:
    xp = ops.xp
    columns = _columns(xp, rules, draws, scores.shape[-1])
    weights = _weights(xp, scores, columns)
    if any(rule.top_p < 1 for rule in rules):
        threshold = xp.maximum(ops.top_p_floor(weights, columns.top_p), columns.min_p)
        weights = xp.where(weights >= threshold, weights, 0)
    elif any(rule.min_p for rule in rules):
        weights = xp.where(weights >= columns.min_p, weights, 0)
    return _drawn(xp, _cut_further(xp, weights, rules), columns).astype(xp.int32)


def _weights(xp: ModuleType, scores: Tensor, columns: _Columns) -> Tensor:
    """The likeliest token gets weight 1, so min_p is a plain threshold."""
    scores = scores.astype(xp.float32)
    return xp.exp((scores - scores.max(axis=-1, keepdims=True)) / columns.temperature)


def _columns(xp: ModuleType, rules: Sequence[Sampling], draws: Sequence[float], width: int) -> _Columns:
    rows = [
        # A share above 1 is never reached, whatever the rounding.
        (r.temperature, min(r.top_k or width, width), r.top_p if r.top_p < 1 else 2, r.min_p, draw)
        for r, draw in zip(rules, draws, strict=True)
    ]
    return _Columns(
        *(xp.array([[value] for value in column], xp.float32) for column in zip(*rows, strict=True))
    )


def _lowest_kept(xp: ModuleType, best: Tensor, columns: _Columns) -> Tensor:
    """Return the lowest of the descending weights that top-k and top-p keep. Its ties stay too."""
    in_top_k = xp.array(np.arange(best.shape[-1], dtype=np.float32)) < columns.top_k
    running = xp.cumsum(xp.where(in_top_k, best, 0), axis=-1)
    kept = in_top_k & (running - best < columns.top_p * running[:, -1:])
    return xp.where(kept, best, 1).min(axis=-1, keepdims=True)


def _cut_further(xp: ModuleType, weights: Tensor, rules: Sequence[Sampling]) -> Tensor:
    """Applies typical-p, then the epsilon and eta cut-offs, to the few rows that ask for them."""
    if all((rule.typical_p, rule.epsilon_cutoff, rule.eta_cutoff) == (1, 0, 0) for rule in rules):
        return weights
    rows = []
    for index, rule in enumerate(rules):
        row = weights[index]
        if rule.typical_p < 1:
            row = _typical(xp, row, rule.typical_p)
        if rule.epsilon_cutoff:
            row = _at_least(xp, row, rule.epsilon_cutoff)
        if eta := rule.eta_cutoff:
            entropy = _surprises(xp, row)[1]
            row = _at_least(xp, row, xp.minimum(eta, eta**0.5 * xp.exp(-entropy)))
        rows.append(row)
    return xp.stack(rows)


def _surprises(xp: ModuleType, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's negative logprob, and their expectation, which is the entropy."""
    shares = weights / weights.sum()
    surprises = -xp.log(xp.maximum(shares, _SMALLEST_SHARE))
    return surprises, (shares * surprises).sum()


def _typical(xp: ModuleType, weights: Tensor, mass: float) -> Tensor:
    """Keeps the tokens whose surprise is nearest the entropy, until they have `mass` of the probability."""
    surprises, entropy = _surprises(xp, weights)
    distances = xp.abs(surprises - entropy)
    order = xp.argsort(distances)
    is_kept = xp.cumsum(weights[order]) - weights[order] <= mass * weights.sum()
    return xp.where(distances <= xp.where(is_kept, distances[order], 0).max(), weights, 0)


def _at_least(xp: ModuleType, weights: Tensor, share: Tensor) -> Tensor:
    """Keeps the tokens with that share of the probability, and always the likeliest."""
    return xp.where(weights >= xp.minimum(share * weights.sum(), weights.max()), weights, 0)


def _drawn(xp: ModuleType, weights: Tensor, columns: _Columns) -> Tensor:
    # A parallel scan need not be monotonic, so tokens without weight are ruled out explicitly.
    running = xp.where(weights > 0, xp.cumsum(weights, axis=-1), 0)
    return xp.argmax(running > running.max(axis=-1, keepdims=True) * columns.draw, axis=-1)
