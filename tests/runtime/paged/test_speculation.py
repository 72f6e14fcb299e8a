"""Drafts change nothing but the number of steps, on every implementation."""

import dataclasses
import json
import shutil
from collections import Counter

import numpy as np
import pytest

from mlxserve.checkpoint.opening import check_draft, open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from tests import tiny
from tests.runtime.support import (
    IMPLEMENTATIONS,
    draft_whatever_it_costs,
    engine_on,
    generate,
    logprob_errors,
    tokens_of,
)


@pytest.fixture(autouse=True)
def drafts(monkeypatch):
    draft_whatever_it_costs(monkeypatch)


# Biased towards two tokens, so that a random model repeats itself, but not always.
FEW_WORDS = ((5, 30.0), (6, 30.0))
REQUESTS = [
    Request(tiny.random_tokens(0, 40), 24, Sampling(temperature=0), logprobs=2),
    Request((5, 6) * 9, 24, Sampling(seed=1, logit_bias=FEW_WORDS), logprobs=0),
    Request((5, 6) * 7, 24, Sampling(seed=2, logit_bias=FEW_WORDS, frequency_penalty=0.5, top_k=3)),
    Request((5,) * 9, 24, Sampling(seed=3, logit_bias=((5, 30.0), (7, 29.0))), frozenset({7}), min_tokens=10),
    Request((1, 2), 24, Sampling(seed=4), frozenset({tiny.IM_END}), grammar="start: /(left |right ){9}/"),
]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_greedy_and_seeded_output_is_unchanged(implementation, tiny_qwen3):
    with engine_on("mlx", tiny_qwen3) as engine:
        plain = generate(engine, REQUESTS)
    for settings in ({"speculative": "ngram"}, {"draft_model_path": tiny_qwen3}):
        with engine_on(implementation, tiny_qwen3, **settings) as engine:
            drafted = generate(engine, REQUESTS)
            stats = engine.stats()
        assert 0 < stats.accepted_tokens_total < stats.guessed_tokens_total
        assert list(map(tokens_of, drafted)) == list(map(tokens_of, plain))
        assert max(logprob_errors(tiny_qwen3, REQUESTS[0], drafted[0])) < 0.01


def test_a_draft_model_that_is_the_served_one_is_always_right(tiny_qwen3):
    with engine_on(IMPLEMENTATIONS[0], tiny_qwen3, draft_model_path=tiny_qwen3) as engine:
        for _ in range(2):  # the second time from the cache, whose pages hold the draft model's KV too
            generate(engine, REQUESTS[:1])
        assert engine.stats().accepted_tokens_total == engine.stats().guessed_tokens_total > 20


def test_sampled_output_has_the_distribution_that_transformers_gives(tiny_qwen3):
    prompt, words, trials = (5, 6, 5, 6, 5, 6, 5, 6, 5, 6), (5, 6), 1200
    request = Request(prompt, 4, Sampling(logit_bias=FEW_WORDS))
    requests = [
        dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, seed=n))
        for n in range(trials)
    ]
    implementation = "cpu" if "cpu" in IMPLEMENTATIONS else "mlx"
    with engine_on(implementation, tiny_qwen3, speculative="ngram", max_step_tokens=256) as engine:
        seen = Counter(
            tuple(tokens_of(outputs)[:3])
            for start in range(0, trials, 8)
            for outputs in generate(engine, requests[start : start + 8])
        )
        assert engine.stats().guessed_tokens_total > trials / 4
    chi_square = 0
    for tokens in np.ndindex(2, 2, 2):
        reply = tuple(words[index] for index in tokens)
        weights = np.exp(np.array(tiny.reference_logprobs(tiny_qwen3, [*prompt, *reply[:-1]]))[-3:, words])
        expected = trials * np.prod(weights[range(3), tokens] / weights.sum(axis=1))
        chi_square += (seen[reply] - expected) ** 2 / expected
    assert chi_square < 24.3  # 7 degrees of freedom, at 0.1%


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_qwen3, tmp_path):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "draft")
    served = open_checkpoint(tiny_qwen3)
    check_draft(served, open_checkpoint(folder))
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    tiny.edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(UserError, match=r"another tokenizer.*is 'b', not 'a'"):
        check_draft(served, open_checkpoint(folder))
