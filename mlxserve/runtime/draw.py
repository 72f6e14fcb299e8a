"""Picks each row's token from its scores: temperature, top-k, top-p and min-p, in that order.

Written once over `ops.xp`: with MLX it stays on the device and never waits for it.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from mlxserve.core.request import Sampling
from mlxserve.ops.base import Ops, Tensor

_GREEDY_BELOW = 1e-5


def pick(ops: Ops, scores: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> Tensor:
    """int32 tokens for [rows, vocab_size] scores. A row's token depends on its own rule and draw alone."""
    xp = ops.xp
    random_rows = [row for row, rule in enumerate(rules) if rule.temperature >= _GREEDY_BELOW]
    if len(random_rows) == len(rules):
        return _draw(xp, scores, rules, draws)
    tokens = xp.argmax(scores, axis=-1).astype(xp.int32)
    if random_rows:
        index = xp.array(random_rows)
        tokens[index] = _draw(
            xp, scores[index], [rules[row] for row in random_rows], [draws[row] for row in random_rows]
        )
    return tokens


def _column(xp: ModuleType, values: Sequence[float]) -> Tensor:
    return xp.array([[value] for value in values], xp.float32)


def _draw(xp: ModuleType, scores: Tensor, rules: Sequence[Sampling], draws: Sequence[float]) -> Tensor:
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
    target = running.max(axis=-1, keepdims=True) * _column(xp, draws)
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
