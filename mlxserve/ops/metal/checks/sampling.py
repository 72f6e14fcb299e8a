"""Checks the kernels that a sampler uses."""

import mlx.core as mx
import numpy as np

from mlxserve.ops.base import (
    MAX_TOP_SCORES,
)
from mlxserve.ops.metal import fused
from mlxserve.ops.metal.checks.case import SCORE_DEVIATION, Case, as_floats, best_columns, in_batches
from mlxserve.ops.metal.source import Programs


@in_batches
def top_k(programs: Programs, case: Case) -> None:
    count = min(MAX_TOP_SCORES, case.shape.vocab_size)
    scores = case.random(case.rows, case.shape.vocab_size)
    # Ties, negative values alone, a mask that leaves too few, and the best all at one end.
    scores[1:2], scores[2:3] = np.round(scores[1:2]), -np.abs(scores[2:3])
    scores[3:4, 3:-3], scores[4:5] = -np.inf, np.sort(scores[4:5])
    wanted = best_columns(scores, count)
    # Penalties and masks turn the scores into float32, which is another variant of the kernel.
    for held in (case.held(scores), mx.array(scores)):
        best, tokens = fused.top_scores(programs, held, count)
        case.expect("its tokens", tokens, wanted)
        case.expect("its scores", mx.maximum(best, -99), np.take_along_axis(scores, wanted, -1).clip(-99))


@in_batches
def top_p(programs: Programs, case: Case) -> None:
    scores = case.random(case.rows, case.shape.vocab_size, deviation=SCORE_DEVIATION)
    # Ties, and a mask that leaves few.
    scores[1:2], scores[2:3, 3:-3] = np.round(scores[1:2]), -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares = np.array([0.9, 0.7, 0.8, 0, 2, 0.3, 0.5, 0.95, 0.99], np.float32)[: case.rows, None]
    floors = as_floats(fused.top_p_floor(programs, mx.array(weights), mx.array(shares)))
    # A float32 sum may put the boundary a token away, so it is the shares that are compared.
    sums = [
        np.where(kept, weights, 0).sum(-1, np.float64, keepdims=True)
        for kept in (weights > floors, weights >= floors)
    ]
    without, with_floor = np.array(sums) / weights.sum(-1, np.float64, keepdims=True)
    case.expect("its shares", mx.array(shares.clip(without, with_floor)), shares.clip(0, 1))
    case.expect(
        "its counts of kept tokens", mx.array((weights >= floors).sum(-1).clip(0, 1)), np.ones(case.rows)
    )
