"""One token's embedding is NaN, so every sequence that holds it has NaN for its logits, keys and values."""

import shutil

import pytest

from mlxserve.core.request import Failure, Request, Sampling
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, tokens_of

POISON = 257


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory, tiny_qwen3):
    def poison(name, tensor):
        if "embed_tokens" in name:
            tensor[POISON] = float("nan")
        return tensor

    folder = shutil.copytree(tiny_qwen3, tmp_path_factory.mktemp("nan") / "model")
    tiny.edit_weights(folder, poison)
    return folder


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_nan_fails_its_own_request_and_leaves_nothing_behind(poisoned, implementation):
    never = ((POISON, -100.0),)
    healthy = [
        Request(tiny.random_tokens(seed, 5), 4, Sampling(seed=seed, logit_bias=never)) for seed in range(2)
    ]
    prompt = (POISON, *tiny.random_tokens(9, 17))
    bad = [
        Request(prompt, 4, Sampling(temperature=0)),
        Request(prompt[:3], 4, Sampling(top_k=5), logprobs=2),
        Request(prompt[:3], 4, Sampling(top_p=0.5), prompt_logprobs=0),
        Request(prompt[:3], 1, embeds=True),
    ]
    with engine_on(implementation, poisoned) as engine:
        beside = generate(engine, healthy + bad)
        for (failure,) in beside[2:]:
            assert isinstance(failure, Failure)
            assert "NaN" in failure.message
        generate(engine, bad[:1])
        assert engine.stats().cached_tokens_total == 0
        afterwards = generate(engine, healthy)
    assert list(map(tokens_of, beside[:2])) == list(map(tokens_of, afterwards))
