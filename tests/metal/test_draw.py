"""A small top-k on a vocabulary of real size: the kernel, its fallback and NumPy, against transformers."""

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

from mlxserve.core.request import Sampling
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.sampling.draw import pick
from tests.runtime.support import IMPLEMENTATIONS

VOCAB_SIZE = 9001
QWEN = Sampling(temperature=0.6, top_k=20, top_p=0.95)


@pytest.fixture(params=IMPLEMENTATIONS)
def picked(request):
    ops = {"mlx": MlxOps, "metal": MetalOps, "cpu": CpuOps}[request.param](mx.float32)
    return lambda scores, rules, draws: pick(ops, ops.xp.array(scores), rules, draws).tolist()


def scores_of(rows):
    return np.random.default_rng(0).normal(0, 2, (rows, VOCAB_SIZE)).astype(np.float32)


@pytest.mark.parametrize("rule", [QWEN, Sampling(top_k=64, min_p=0.05), Sampling(top_k=1)])
def test_each_token_gets_the_share_of_draws_that_transformers_gives_it(picked, rule):
    scores = torch.tensor(scores_of(1))
    for warper in (
        transformers.TemperatureLogitsWarper(rule.temperature),
        transformers.TopKLogitsWarper(rule.top_k),
        transformers.TopPLogitsWarper(rule.top_p),
        transformers.MinPLogitsWarper(rule.min_p),
    ):
        scores = warper(None, scores)
    shares, tokens = (each.numpy() for each in scores.softmax(-1)[0].sort(descending=True))
    shares, tokens = shares[shares > 0], tokens[shares > 0]
    # Just inside both ends of each token's interval.
    draws = (np.cumsum(shares)[:, None] - shares[:, None] * [0.99, 0.01]).ravel().tolist()
    assert picked(scores_of(1).repeat(len(draws), 0), [rule] * len(draws), draws) == tokens.repeat(2).tolist()


def test_a_row_ignores_its_neighbours_even_among_ties(picked):
    rules = [QWEN, Sampling(top_p=0.9), Sampling(temperature=0), Sampling(top_k=64), Sampling(top_k=65)] * 2
    scores, draws = np.round(scores_of(len(rules))), np.linspace(0.3, 0.99, len(rules)).tolist()
    apart = [picked(scores[row : row + 1], [rules[row]], [draws[row]])[0] for row in range(len(rules))]
    assert picked(scores, rules, draws) == apart


def test_a_masked_token_is_never_drawn(picked):
    scores = np.full((2, VOCAB_SIZE), -np.inf, np.float32)
    scores[:, [4100, 9000]] = 1
    assert picked(scores, [QWEN] * 2, [0, 1 - 2**-23]) == [4100, 9000]


def test_scores_that_are_not_numbers_still_give_a_real_token(picked):
    [token] = picked(np.full((1, VOCAB_SIZE), np.nan, np.float32), [QWEN], [0.5])
    assert 0 <= token < VOCAB_SIZE
