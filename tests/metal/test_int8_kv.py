"""An int8 KV cache through the whole engine, against transformers."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.models import attention
from mlxserve.models.attention import balanced
from mlxserve.ops.base import HeadNorms, Span
from mlxserve.ops.mlx import int8
from mlxserve.ops.mlx.ops import MlxOps
from tests import tiny
from tests.metal.cases import make_spec
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors

PROMPT = tiny.random_tokens(0, 70)
# The tiny model is made to magnify every error.
MEAN_TOLERANCE = 0.08


def mean_error(engine, folder, *prompts):
    requests = [Request(prompt, 4, Sampling(seed=0), logprobs=5) for prompt in prompts]
    results = generate(engine, requests)
    errors = [logprob_errors(folder, *pair) for pair in zip(requests, results, strict=True)]
    return np.mean(errors), [outputs[0].cached_tokens for outputs in results]


def test_the_format():
    words = int8.pack(mx.array([[254.0, -127.2, 2.9, 0.0], [0.0] * 4]))
    assert np.array(words[:, :1]).view(np.int8).tolist() == [[127, -64, 1, 0], [0] * 4]
    assert np.array(words[:, 1:]).view(np.float32).tolist() == [[2.0], [0.0]]
    assert int8.unpack(words, mx.float16).tolist() == [[254, -128, 2, 0], [0] * 4]


def test_a_token_takes_what_the_budget_charges():
    cache = MlxOps(mx.bfloat16).new_cache(make_spec(kv_heads=4, head_size=128, int8_kv=True), pages=1)
    assert cache.nbytes == 16 * 2 * 4 * (128 + 4)


def test_a_head_that_does_not_fill_words_is_refused():
    with pytest.raises(UserError, match="multiple of 4"):
        MlxOps(mx.float32).new_cache(make_spec(head_size=6, int8_kv=True), pages=1)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_alone_batched_and_cached(implementation, tiny_qwen3):
    with engine_on(implementation, tiny_qwen3, kv_cache_dtype="int8") as engine:
        alone, _ = mean_error(engine, tiny_qwen3, PROMPT)
        batched, cached_tokens = mean_error(engine, tiny_qwen3, PROMPT[:40], (7,), PROMPT + PROMPT)
    assert cached_tokens == [32, 0, 64]
    assert 1e-4 < alone < MEAN_TOLERANCE
    assert 1e-4 < batched < MEAN_TOLERANCE


def test_outliers_in_the_key_norm_cost_nothing(tmp_path, monkeypatch):
    gains = torch.ones(64)
    gains[[5, 37, 30, 62]] = 90

    def plant(name, weight):
        power = 1 if "k_norm" in name else -1 if "q_norm" in name else 0
        return (weight * gains**power).to(weight.dtype) if power else weight

    tiny.edit_weights(folder := tiny.write_model(tmp_path), plant)

    def error():
        with engine_on("mlx", folder, kv_cache_dtype="int8") as engine:
            return mean_error(engine, folder, PROMPT)[0]

    assert error() < MEAN_TOLERANCE
    monkeypatch.setattr(attention, "balanced", lambda ops, norms: norms)
    assert error() > 5 * MEAN_TOLERANCE


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_balancing_changes_no_bit_of_the_output(dtype):
    ops, spec, rng = MlxOps(dtype), make_spec(), np.random.default_rng(0)
    key = rng.normal(size=64) * 10 ** rng.uniform(-2, 2, 64)
    key[[3, 35]] = 0
    norms = HeadNorms(*(ops.load_vector(mx.array(w)) for w in (rng.normal(0, 0.1, 64), key)), 1e-6)
    qkv = mx.array(rng.normal(size=(9, 12 * 64))).astype(dtype)
    plan = ops.plan(spec, [Span(0, 9, np.zeros(1, np.int32))])
    evened = balanced(ops, norms)
    assert mx.abs(evened.key).max() < 1.5
    assert mx.array_equal(*(ops.attention(qkv, n, ops.new_cache(spec, 1), plan) for n in (norms, evened)))
