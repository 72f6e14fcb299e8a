"""Quantised checkpoints as mlx-lm writes them, and quantising while loading."""

import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from mlxserve.models.decoder import Decoder
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.weights.loader import Loader
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate

PROMPT = tiny.random_tokens(0, 40)


def prompt_logprobs(implementation, folder, **settings):
    with engine_on(implementation, folder, **settings) as engine:
        [[output]] = generate(engine, [Request(PROMPT, 1, prompt_logprobs=0)])
    return np.array([logprob.value for logprob in output.prompt_logprobs])


def mlx_lm_logprobs(folder):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    logits = model(mx.array([PROMPT[:-1]]))[0]
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[range(len(PROMPT) - 1), PROMPT[1:]]


def mixed_widths(path, module):
    return {"bits": 6, "group_size": 32} if path.endswith(("v_proj", "down_proj")) else True


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ({"tie_word_embeddings": True}, {"q_bits": 4}),
        ({}, {"q_bits": 3, "quant_predicate": mixed_widths}),
        (tiny.MOE, {"q_bits": 4}),
        (tiny.GRANITE, {"q_bits": 6}),
    ],
)
def test_mlx_community_checkpoints_match_mlx_lm(implementation, architecture, options, tmp_path):
    source = tiny.write_model(tmp_path / "source", **architecture)
    # mlx-lm reads the names that transformers 4 wrote.
    tiny.edit_json(source / "config.json", rope_theta=1e4, num_experts=architecture.get("num_experts"))
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=True, **options)
    errors = abs(prompt_logprobs(implementation, tmp_path / "mlx") - mlx_lm_logprobs(tmp_path / "mlx"))
    # The CPU kernels round the activations of quantised layers.
    assert errors.mean() < (0.1 if implementation == "cpu" else 1e-3)
    with pytest.raises(UserError, match="already quantised"):
        prompt_logprobs(implementation, tmp_path / "mlx", quantize_bits=4)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_quantising_while_loading_errs_less_with_more_bits(implementation, tiny_qwen3):
    exact = tiny.reference_logprobs(tiny_qwen3, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    errors = [
        abs(prompt_logprobs(implementation, tiny_qwen3, quantize_bits=b) - exact).mean() for b in (8, 6, 4)
    ]
    assert 1e-3 < errors[0] < errors[1] < errors[2] < 1.5
    assert errors[0] < 0.12


def load(folder, bits=None):
    checkpoint, ops = open_checkpoint(folder), MlxOps(mx.bfloat16)
    loader = Loader(checkpoint, ops, bits, lambda progress: None)
    Decoder(checkpoint.config, loader, ops, 16)
    loader.finish()
    return loader.loaded_bytes


@pytest.fixture
def no_buffer_cache():
    """Metal would otherwise reuse, and count, a freed buffer up to two pages larger than was asked for."""
    previous = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(previous)


@pytest.mark.usefixtures("no_buffer_cache")
def test_quantising_never_holds_the_whole_unquantised_model(tmp_path):
    # Every layer's matrices fill whole pages of 16 KiB, to which Metal rounds a buffer up.
    folder = tiny.write_model(tmp_path, num_hidden_layers=24, intermediate_size=256)
    quantised_bytes = load(folder, 4)
    assert quantised_bytes < 0.3 * load(folder)
    assert MlxOps(mx.bfloat16).peak_bytes(lambda: load(folder, 4)) < 1.3 * quantised_bytes


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"intermediate_size": 256}, r"gate_proj.weight has the shape \[192, 128\].*\[256, 128\]"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "no place for 11 of the tensors"),
    ],
)
def test_a_config_from_another_model(tmp_path, tiny_qwen3, changes, words):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=words):
        load(folder)
