"""The sampler, on both array libraries, against transformers' logits processors."""

import sys
import tracemalloc
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

from mlxserve.checkpoint.text.generation import TokenRules
from mlxserve.core.request import Request, Sampling
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.sampling.sampler import LogitRows, SamplerState, sample
from mlxserve.runtime.sampling.token_rules import RuleMasks

VOCAB_SIZE = 40
PROMPT = (1, 2, 3, 3)
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB_SIZE).astype(np.float32)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")
pytestmark = pytest.mark.parametrize("xp", [pytest.param(np, marks=on_linux), mx], ids=["numpy", "mlx"])


def state(xp, sampling, generated=(), **options):
    masks = RuleMasks(xp, VOCAB_SIZE, TokenRules())
    return SamplerState(xp, VOCAB_SIZE, Request(PROMPT, 100, sampling, **options), generated, None, masks)


def step(xp, states):
    ops = MlxOps(mx.float32) if xp is mx else CpuOps(None, threads=1)
    return sample(ops, xp.array(np.tile(LOGITS, (len(states), 1))), list(map(LogitRows, states))).tolist()


def expected_distribution(rules, generated):
    scores = torch.tensor(LOGITS)[None].clone()
    history = torch.tensor([PROMPT + generated])
    for token, bias in rules.logit_bias:
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(rules.repetition_penalty)(
        history[:, -rules.repetition_window :], scores
    )
    for token in set(generated):  # OpenAI's formula, which transformers lacks
        scores[0, token] -= generated.count(token) * rules.frequency_penalty + rules.presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(rules.temperature),
        transformers.TopKLogitsWarper(rules.top_k or VOCAB_SIZE),
        transformers.TopPLogitsWarper(rules.top_p),
        transformers.MinPLogitsWarper(rules.min_p),
        *([transformers.TypicalLogitsWarper(rules.typical_p)] if rules.typical_p < 1 else []),
        *([transformers.EpsilonLogitsWarper(rules.epsilon_cutoff)] if rules.epsilon_cutoff else []),
        *([transformers.EtaLogitsWarper(rules.eta_cutoff)] if rules.eta_cutoff else []),
    ):
        scores = warper(history, scores)
    return scores.softmax(-1)[0].numpy()


BEST = int(LOGITS.argmax())
RULES = [
    Sampling(),
    Sampling(temperature=0.5),
    Sampling(top_k=5),
    Sampling(top_k=1000),
    Sampling(top_p=0.6),
    Sampling(top_p=0.0),
    Sampling(min_p=0.2),
    Sampling(temperature=1.7, top_k=12, top_p=0.8, min_p=0.1),
    Sampling(repetition_penalty=2.5),
    Sampling(repetition_penalty=2.5, repetition_window=2),
    Sampling(typical_p=0.4),
    Sampling(top_k=15, typical_p=0.7, epsilon_cutoff=0.08),
    Sampling(epsilon_cutoff=0.9),
    Sampling(eta_cutoff=0.2),
    Sampling(presence_penalty=1.5),
    Sampling(frequency_penalty=0.7),
    Sampling(logit_bias=((BEST, -100.0), (7, 3.0))),
]


@pytest.mark.parametrize("rules", RULES)
def test_distribution(xp, rules):
    draws, generated = 3000, (BEST, BEST, 5)
    tokens = step(xp, [state(xp, replace(rules, seed=seed), generated) for seed in range(draws)])
    observed = np.bincount(tokens, minlength=VOCAB_SIZE) / draws
    expected = expected_distribution(rules, generated)
    assert not observed[expected == 0].any()
    assert (abs(observed - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws) + 1 / draws).all()


def test_a_row_ignores_its_neighbours(xp):
    rules = [replace(each, seed=7) for each in [*RULES, Sampling(temperature=0)]]
    for members in (rules, [rules[0], rules[2], rules[6]]):
        together = [state(xp, each) for each in members]
        apart = [state(xp, each) for each in members]
        for _ in range(12):
            assert step(xp, together) == [step(xp, [each])[0] for each in apart]


def test_state_rebuilt_after_a_preemption_carries_on_alike(xp):
    rules = Sampling(seed=-(2**70), repetition_penalty=1.5, frequency_penalty=0.5)
    kept, generated = state(xp, rules), ()
    for _ in range(30):
        [token] = step(xp, [kept])
        assert step(xp, [state(xp, rules, generated)]) == [token]
        generated += (token,)


def test_stop_tokens_wait_for_min_tokens(xp):
    greedy = state(xp, Sampling(temperature=0), stop_token_ids=frozenset({BEST, 10**6}), min_tokens=2)
    second_best = int(np.argsort(LOGITS)[-2])
    assert [step(xp, [greedy])[0] for _ in range(3)] == [second_best, second_best, BEST]


def test_a_bias_and_barred_stops_hold_no_row_of_the_vocabulary(xp):
    vocab_size, request = 150_000, Request((1,), 9, Sampling(logit_bias=((7, 2.0),)), frozenset({9}), 5)
    masks = RuleMasks(xp, vocab_size, TokenRules())
    tracemalloc.start()
    try:
        state = SamplerState(xp, vocab_size, request, (), None, masks)
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held_bytes < 20_000
    assert state.adjust(xp.zeros(vocab_size, xp.float32))[6:10].tolist() == [0, 2, 0, -np.inf]
