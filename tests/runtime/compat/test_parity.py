"""The compat runner against transformers."""

import pytest

from mlxserve.core.request import Request, Sampling
from tests import tiny
from tests.runtime.compat.support import IMPLEMENTATIONS, MODELS, start
from tests.runtime.support import generate, logprob_errors

TOLERANCE = 0.02


def request(prompt, max_tokens, **fields):
    return Request(tuple(prompt), max_tokens, Sampling(seed=len(prompt)), logprobs=3, **fields)


@pytest.fixture(scope="module", params=[(n, i) for n in MODELS for i in IMPLEMENTATIONS], ids="-".join)
def served(request, compat_model):
    name, implementation = request.param
    return compat_model(name), start(implementation, compat_model(name))[0]


def test_alone_past_the_window(served):
    folder, engine = served
    asked = request(tiny.random_tokens(1, 70), 30, prompt_logprobs=2)
    (outputs,) = generate(engine, [asked])
    assert len(outputs[0].prompt_logprobs) == 69
    assert max(logprob_errors(folder, asked, outputs)) < TOLERANCE


def test_rows_that_join_and_leave_a_batch(served):
    folder, engine = served
    sizes = [(3, 40), (60, 9), (20, 30), (101, 12), (1, 17)]
    asked = [request(tiny.random_tokens(10 + length, length), count) for length, count in sizes]
    for each, outputs in zip(asked, generate(engine, asked), strict=True):
        assert len(outputs) == each.max_tokens
        assert max(logprob_errors(folder, each, outputs)) < TOLERANCE


def test_each_turn_of_a_chat_reuses_the_whole_prompt_before(served):
    folder, engine = served
    prompt = ()
    for turn in range(3):
        before, prompt = prompt, prompt + tiny.random_tokens(20 + turn, 37)
        asked = request(prompt, 5, message_ends=(len(prompt) - 3,))
        (outputs,) = generate(engine, [asked])
        assert outputs[0].cached_tokens >= len(before)
        assert max(logprob_errors(folder, asked, outputs)) < TOLERANCE


def test_copies_of_a_prompt_read_it_once(served):
    folder, engine = served
    prompt, read_before = tiny.random_tokens(30, 50), engine.stats().prefill_tokens_total
    asked = [Request(prompt, 4 + seed, Sampling(seed=seed), logprobs=1) for seed in range(3)]
    for each, outputs in zip(asked, generate(engine, asked), strict=True):
        assert max(logprob_errors(folder, each, outputs)) < TOLERANCE
    assert engine.stats().prefill_tokens_total - read_before < 60
