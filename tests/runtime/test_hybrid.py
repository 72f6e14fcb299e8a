"""Qwen's hybrid models in the real engine, against transformers."""

import pytest
import torch

from mlxserve.core.request import Request, Sampling
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors

GREEDY = Sampling(temperature=0)
TOLERANCE = 2e-3
MODELS = {
    "qwen3_5": tiny.HYBRID | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3_5_moe": tiny.HYBRID_MOE | {"rope": tiny.YARN},
    # Sizes that fill no vector.
    "qwen3_next": tiny.NEXT | {"linear_key_head_dim": 20, "linear_value_head_dim": 40},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.write_model(tmp_path_factory.mktemp(name), dtype=torch.float32, **settings)
        for name, settings in MODELS.items()
    }


def request_for(prompt, max_tokens=4, **more):
    return Request(tuple(prompt), max_tokens, GREEDY, logprobs=3, **more)


def assert_exact(folder, requests, outputs):
    for request, each in zip(requests, outputs, strict=True):
        assert len(each) == request.max_tokens
        assert max(logprob_errors(folder, request, each)) < TOLERANCE


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", MODELS)
def test_equals_transformers_alone_batched_and_chunked(folders, name, implementation):
    with engine_on(implementation, folders[name], max_num_seqs=4) as engine:
        alone = [request_for(tiny.random_tokens(0, 70), prompt_logprobs=1)]
        assert_exact(folders[name], alone, generate(engine, alone))
        # Shorter than the convolution, of equal length, and leaving at different times for others to join.
        sizes = [(1, 6), (2, 2), (9, 5), (9, 3), (53, 4), (1, 2)]
        batch = [
            request_for(tiny.random_tokens(seed, size), count) for seed, (size, count) in enumerate(sizes, 1)
        ]
        assert_exact(folders[name], batch, generate(engine, batch))
