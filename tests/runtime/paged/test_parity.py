"""The whole engine against transformers, in float32."""

import shutil
import sys

import pytest
import torch
import transformers

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.memory.elastic import REST_TOKENS
from mlxserve.core.request import Request, Sampling
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors
from tests.support import SMOLLM_135M, hub_model

TOLERANCE = 0.01
PAGE_TOKENS = 16


def request(prompt, max_tokens, **options):
    # Sampling at random visits unlikely tokens too.
    return Request(tuple(prompt), max_tokens, Sampling(seed=len(prompt)), logprobs=5, **options)


def check(engine, folder, *requests):
    results = generate(engine, requests)
    for each, outputs in zip(requests, results, strict=True):
        assert len(outputs) == each.max_tokens
        assert max(logprob_errors(folder, each, outputs)) < TOLERANCE
    return results


@pytest.fixture(
    scope="module", params=["qwen3", "qwen3-yarn", pytest.param("smollm2", marks=pytest.mark.slow)]
)
def folder(request, tiny_qwen3, tmp_path_factory):
    if request.param == "qwen3-yarn":
        return tiny.write_model(tmp_path_factory.mktemp("yarn"), rope=tiny.YARN, max_position_embeddings=256)
    return tiny_qwen3 if request.param == "qwen3" else hub_model(SMOLLM_135M)


def first_layers(folder, count, target):
    transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=count).save_pretrained(target)
    shutil.copy(folder / "tokenizer.json", target)
    return target


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_alone_batched_cached_and_preempted(implementation, folder, tmp_path):
    if (
        len(open_checkpoint(folder).config.layers) > 3
        and implementation != "cpu"
        and sys.platform != "darwin"
    ):
        folder = first_layers(folder, 3, tmp_path)  # stock MLX on a CPU takes minutes for them all
    pool_bytes = 6 * PAGE_TOKENS * open_checkpoint(folder).config.kv_bytes_per_token(4)
    with engine_on(implementation, folder, kv_bytes=pool_bytes, max_step_tokens=24) as engine:
        long_prompt = tiny.random_tokens(0, 37)
        [alone] = check(engine, folder, request(long_prompt, 3))
        assert alone[0].cached_tokens == 0

        [hit] = check(engine, folder, request(long_prompt + tiny.random_tokens(1, 4), 3))
        assert hit[0].cached_tokens == 2 * PAGE_TOKENS

        batch = check(
            engine,
            folder,
            request(tiny.random_tokens(2, 1), 4),
            request(long_prompt[:20], 3),
            request(tiny.random_tokens(3, 27), 2, prompt_logprobs=2),
        )
        assert batch[1][0].cached_tokens == PAGE_TOKENS
        assert len(batch[2][0].prompt_logprobs) == 26
        assert engine.stats().preemptions_total == 0

        # Three sequences fill the six pages, and each then needs a third.
        check(engine, folder, *(request(tiny.random_tokens(4 + n, 29 + n), 6) for n in range(3)))
        assert engine.stats().preemptions_total > 0


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_deep_context_while_the_pool_grows(implementation, tmp_path):
    folder = tiny.write_model(tmp_path, rope=tiny.YARN | {"original_max_position_embeddings": 512})
    with engine_on(implementation, folder, max_step_tokens=300, page_tokens=64) as engine:
        check(
            engine, folder, request(tiny.random_tokens(0, 1100), 8), request(tiny.random_tokens(1, 1300), 3)
        )
        assert engine.stats().kv_allocated_tokens > REST_TOKENS


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "qwen2-biases-f16": {"model_type": "qwen2", "dtype": torch.float16},
    "qwen3-tied-head128-f32": {"tie_word_embeddings": True, "head_dim": 128, "dtype": torch.float32},
    "llama-all-biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-linear-rope": {"model_type": "llama", "rope": {"rope_type": "linear", "factor": 3.0}},
    "llama3-rope-no-gqa": {"model_type": "llama", "rope": LLAMA3_ROPE, "num_key_value_heads": 4},
    "yarn-options": {
        "rope": tiny.YARN | {"beta_fast": 4, "beta_slow": 2, "attention_factor": 1.3, "truncate": False}
    },
    "yarn-mscale": {"rope": tiny.YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_architecture_options(implementation, variant, tmp_path):
    folder = tiny.write_model(tmp_path, **VARIANTS[variant])
    with engine_on(implementation, folder) as engine:
        check(engine, folder, request(tiny.random_tokens(0, 90), 4, prompt_logprobs=1))


def test_yarn_written_as_qwens_model_cards_say(tiny_qwen3, tmp_path):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "model")
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    tiny.edit_json(folder / "config.json", rope_parameters=None, rope_theta=5e5, rope_scaling=scaling)
    with engine_on("mlx", folder) as engine:
        check(engine, folder, request(tiny.random_tokens(0, 90), 4))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("bfloat16", 0.3)])
def test_sixteen_bit_types_stay_close(implementation, dtype, tolerance, tiny_qwen3):
    each = request(tiny.random_tokens(0, 40), 8)
    with engine_on(implementation, tiny_qwen3, dtype=dtype) as engine:
        [outputs] = generate(engine, [each])
    # Run in bfloat16, transformers is itself up to 0.3 from its float32 here, and 0.045 on average.
    errors = logprob_errors(tiny_qwen3, each, outputs)
    assert 1e-4 < max(errors) < tolerance
    assert sum(errors) / len(errors) < tolerance / 4
