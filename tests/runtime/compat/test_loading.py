"""Which configs reach mlx-lm's classes, in what form, and what is refused."""

import shutil
import statistics

import mlx.core as mx
import pytest
from mlx_lm.convert import convert
from mlx_lm.utils import load_model

from mlxserve.checkpoint.opening import open_model
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import EngineSettings
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.building import build
from mlxserve.runtime.compat.model import CompatModel
from mlxserve.sizing.compat_probe import Recipe
from tests import tiny
from tests.runtime.compat.support import IMPLEMENTATIONS, MODELS, start
from tests.runtime.support import UnwiredGpu, generate, logprob_errors

REQUEST = Request(tiny.random_tokens(0, 30), 4, Sampling(temperature=0), logprobs=2, prompt_logprobs=0)


def errors(folder, engine):
    return logprob_errors(folder, REQUEST, generate(engine, [REQUEST])[0])


@pytest.fixture
def edited(tmp_path):
    def copy_with(source, **changes):
        folder = shutil.copytree(source, tmp_path / "a [copy]")
        tiny.edit_json(folder / "config.json", **changes)
        return folder

    return copy_with


def test_a_rope_that_our_decoder_lacks_is_served(tmp_path):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 8, "factor": 256.0}
    rope |= {"short_factor": [3.0] * 32, "long_factor": [3.0] * 32}
    folder = tiny.write_model(tmp_path, "llama", rope=rope)
    engine, info = start("mlx", folder)
    assert "lacks RoPE scaling of type 'longrope'" in info.runner[0]
    assert max(errors(folder, engine)) < 0.02


def test_a_window_that_the_class_lacks_bounds_the_context(tmp_path):
    folder = tiny.write_model(tmp_path, "mistral", sliding_window=40)
    engine, info = start("mlx", folder)
    assert info.max_model_len == 40
    assert max(errors(folder, engine)) < 0.02
    with pytest.raises(UserError, match="sliding window of 40"):
        start("mlx", folder, max_model_len=41)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "t5"}, "Neither mlxserve nor mlx-lm"),
        ({"model_type": "../utils"}, "Neither mlxserve nor mlx-lm"),
        ({"model_type": "cache"}, "Neither mlxserve nor mlx-lm"),
        ({"model_type": "gemma", "model_file": "code.py"}, "its own Python code"),
        ({"hidden_act": "gelu"}, "the activation 'gelu' is not supported"),
        ({"use_sliding_window": True, "partial_rotary_factor": 0.5}, "partial_rotary_factor is not"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes quantisation"),
    ],
)
def test_what_mlx_lm_would_ignore_or_lacks_is_refused(tiny_qwen3, edited, changes, words):
    with pytest.raises(UserError, match=words):
        open_model(edited(tiny_qwen3, **changes))


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"num_hidden_layers": 2}, {}, "cannot build this model .*parameters not in model"),
        ({"hidden_size": "wide"}, {}, "cannot build this model"),
        ({}, {"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8 is not possible"),
        ({}, {"attention": "kernel"}, "--attention kernel is not possible"),
        ({}, {"draft_model_path": "small"}, "--draft-model is not possible"),
    ],
)
def test_a_start_that_cannot_work(compat_model, edited, changes, settings, words):
    with pytest.raises(UserError, match=words):
        start("mlx", edited(compat_model("gemma3"), **changes), **settings)


def test_json_saved_on_windows(compat_model, edited):
    folder = edited(compat_model("gemma3"))
    (folder / "config.json").write_bytes((folder / "config.json").read_text().encode("utf-8-sig"))
    assert max(errors(compat_model("gemma3"), start("mlx", folder)[0])) < 0.02


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_quantising_while_loading(compat_model, implementation):
    folder = compat_model("deepseek_v3")
    _, whole = start(implementation, folder)
    engine, info = start(implementation, folder, quantize_bits=8)
    assert info.weights_bytes < 0.62 * whole.weights_bytes
    # The median, since a near-tie between experts may fall the other way. Rounding the weights costs 0.06
    # on either back end. The CPU kernels round their inputs too, which doubles it.
    assert 0.002 < statistics.median(errors(folder, engine)) < (0.2 if implementation == "cpu" else 0.1)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_a_conversion_by_mlx_lm_runs_as_it_does_there(compat_model, tmp_path, mode):
    source, folder = compat_model("deepseek_v3"), tmp_path / "converted"
    convert(str(source), str(folder), quantize=True, q_group_size=32, q_mode=mode, dtype="float32")
    engine, _ = start(IMPLEMENTATIONS[-1], folder)
    (outputs,) = generate(engine, [REQUEST])
    # By itself, mlx-lm's class would pass over `rope_parameters`.
    reference, _ = load_model(folder, model_config={"rope_scaling": MODELS["deepseek_v3"]["rope"]})
    logits = reference(mx.array([REQUEST.prompt]))[0]
    expected = (logits - mx.logsumexp(logits, axis=-1, keepdims=True)).tolist()
    found = zip(expected, REQUEST.prompt[1:], outputs[0].prompt_logprobs, strict=False)
    assert statistics.median(abs(row[token] - logprob.value) for row, token, logprob in found) < 0.1
    with pytest.raises(UserError, match="already quantised"):
        start("mlx", folder, quantize_bits=4)


def test_a_class_that_batches_wrongly_decodes_in_turns(compat_model, monkeypatch):
    monkeypatch.setattr(library.module("models.cache").BatchKVCache, "make_mask", lambda *a, **k: None)
    folder = compat_model("deepseek_v3")
    engine, info = start("mlx", folder)
    assert "one request at a time" in info.runner[1]
    asked = [Request(tiny.random_tokens(length, length), 4, logprobs=1) for length in (3, 20)]
    for each, outputs in zip(asked, generate(engine, asked), strict=True):
        assert max(logprob_errors(folder, each, outputs)) < 0.02


def test_a_class_whose_cache_does_not_come_back_gets_no_prefix_cache(compat_model, monkeypatch):
    monkeypatch.setattr("mlxserve.runtime.compat.store.decode_state", lambda caches, content: None)
    engine, info = start("mlx", compat_model("gemma3"))
    assert not info.prefix_caching
    request = Request(REQUEST.prompt, 1)
    assert [generate(engine, [request])[0][0].cached_tokens for _ in range(2)] == [0, 0]


def test_a_class_that_rules_tokens_out_is_not_taken_for_damaged(compat_model, monkeypatch):
    model = library.module("models.deepseek_v3").Model
    logits_of = model.__call__
    monkeypatch.setattr(model, "__call__", lambda *a, **k: logits_of(*a, **k).at[..., 7].add(-mx.inf))
    engine, info = start("mlx", compat_model("deepseek_v3"))
    assert info.runner[1].startswith("batches")
    assert len(generate(engine, [Request(REQUEST.prompt, 3)])[0]) == 3


def test_start_up_never_prefills_a_whole_step_in_one_go_on_a_gpu(compat_model, monkeypatch):
    lengths, raw_logits = [], CompatModel.raw_logits

    def noting(model, tokens, *others):
        lengths.append(tokens.shape[1])
        return raw_logits(model, tokens, *others)

    monkeypatch.setattr(CompatModel, "raw_logits", noting)
    start("mlx", compat_model("gemma3"), max_step_tokens=2048)
    assert max(lengths) == 256


def test_quantising_keeps_8_bits_in_an_embedding_that_is_the_head_too(compat_model):
    checkpoint = open_model(compat_model("gemma3"))
    settings = EngineSettings(checkpoint.path, quantize_bits=4)
    model, _ = build(Recipe.of(checkpoint.config, checkpoint.tensors, settings, UnwiredGpu.info))
    assert (model.model.embed_tokens.bits, model.layers[0].mlp.up_proj.bits) == (8, 4)
