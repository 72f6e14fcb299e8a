"""Gemma, gpt-oss, GLM and DeepSeek in the real engine, against transformers."""

import contextlib
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm import convert
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.compat.config import parse_any_config
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import SharingSettings
from mlxserve.ops.mlx.ops import MlxOps
from tests import shrunk, tiny
from tests.product.support import run_command
from tests.runtime.paged.test_hybrid import assert_exact, request_for
from tests.runtime.paged.test_speculation import FEW_WORDS
from tests.runtime.support import (
    IMPLEMENTATIONS,
    draft_whatever_it_costs,
    engine_on,
    generate,
    logprob_errors,
    tokens_of,
)
from tests.weights.gguf.support import ALL_OPS, MOE, load

FASTEST = IMPLEMENTATIONS[-1] if len(IMPLEMENTATIONS) > 2 else "mlx"
# What a token takes in the layers without a window: keys and values, by KV heads, by the size of a head.
FULL_FLOATS = {"gemma3": 2 * 64, "gemma4": 2 * 512, "gemma4-small": 2 * 2 * 128, "gpt-oss": 2 * 2 * 64}
WINDOWED = list(FULL_FLOATS)
# The emulator is slow, so it takes the models whose kernels add nothing to another's only with `-m slow`.
EVERY_PAIR = [
    pytest.param(name, each, marks=[pytest.mark.slow] * (name in ("gemma3", "glm")) + [pytest.mark.metal])
    if each == "metal"
    else (name, each)
    for name in shrunk.MODELS
    for each in ("mlx", "metal", *IMPLEMENTATIONS[2:])
]
every_pair = pytest.mark.parametrize(("name", "implementation"), EVERY_PAIR)


def ask(engine, folder, *requests):
    """Returns how much of each came from the cache."""
    outputs = generate(engine, requests)
    assert_exact(folder, requests, outputs)
    return [each[0].cached_tokens for each in outputs]


@every_pair
def test_equals_transformers_alone_batched_cached_preempted_and_restarted(
    shrunk_models, name, implementation, tmp_path
):
    folder, prompt = shrunk_models(name), tiny.random_tokens(0, 70)
    settings = {"sharing": SharingSettings(home=tmp_path)}
    with engine_on(implementation, folder, **settings) as engine, contextlib.closing(engine):
        assert ask(engine, folder, request_for(prompt, prompt_logprobs=1)) == [0]
        batch = [request_for(tiny.random_tokens(size, size), 5) for size in (1, 14, 30)]
        assert ask(engine, folder, request_for((*prompt, 7, 7)), *batch) == [64, 0, 0, 0]

        growing = [request_for(tiny.random_tokens(size, size), 8) for size in (36, 44)]
        outputs = [[], []]
        for index, request in enumerate(growing):
            engine.add(index, request)
        while engine.busy:
            is_due = len(outputs[1]) == 3 and not engine.stats().preemptions_total
            used_pages = engine.stats().kv_used_tokens // 16
            for index, output in engine._engine.shrink(used_pages // 2) if is_due else engine.advance():
                outputs[index].append(output)
        assert engine.stats().preemptions_total > 0
        assert_exact(folder, growing, outputs)
    with engine_on(implementation, folder, **settings) as engine, contextlib.closing(engine):
        assert ask(engine, folder, request_for((*prompt, 8))) == [64]


@pytest.mark.slow
@every_pair
def test_drafts_with_int8_kv(shrunk_models, name, implementation, monkeypatch):
    """Rounding can change an expert, so transformers is compared by the median."""
    draft_whatever_it_costs(monkeypatch)
    request = Request((*(5,) * 7, 6) * 4, 14, Sampling(seed=1, logit_bias=((5, 99.0),)), logprobs=2)
    with engine_on(implementation, shrunk_models(name), kv_cache_dtype="int8", speculative="ngram") as engine:
        [outputs] = generate(engine, [request])
        assert 0 < engine.stats().accepted_tokens_total < engine.stats().guessed_tokens_total
    assert 1e-4 < np.median(logprob_errors(shrunk_models(name), request, outputs)) < 0.05


@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss", "glm"])
@pytest.mark.parametrize("source", ["n-grams", "draft model"])
def test_drafts_across_many_windows_equal_transformers(shrunk_models, name, source, monkeypatch):
    draft_whatever_it_costs(monkeypatch)
    folder = shrunk_models(name)
    settings = {"speculative": "ngram"} if source == "n-grams" else {"draft_model_path": folder}
    requests = [
        Request((5, 6) * size, 70, Sampling(seed=size, logit_bias=FEW_WORDS), logprobs=2) for size in (3, 20)
    ]
    requests.append(request_for(tiny.random_tokens(0, 30), 70))
    with engine_on(FASTEST, folder, **settings) as engine:
        assert_exact(folder, requests, generate(engine, requests))
        assert 10 < engine.stats().accepted_tokens_total < engine.stats().guessed_tokens_total


@pytest.mark.parametrize("name", WINDOWED)
def test_deep_in_a_reply_only_the_layers_without_a_window_hold_much(shrunk_models, name):
    with engine_on(FASTEST, shrunk_models(name), max_step_tokens=512) as engine:
        engine.add(0, Request(tiny.random_tokens(0, 3000), 9))
        while not engine.advance():
            pass
        engine.advance()
        runner, needed_bytes = engine._engine._runner, 3000 * FULL_FLOATS[name] * 4
        held_bytes = sum(
            cache.nbytes for pool in (runner._pool, runner.window_store.pool) for cache in pool.caches
        )
        used_bytes = engine.stats().kv_used_tokens * FULL_FLOATS[name] * 4
        assert needed_bytes < used_bytes < 1.1 * needed_bytes
        assert held_bytes == pytest.approx(
            engine.stats().kv_allocated_tokens * FULL_FLOATS[name] * 4, rel=0.01
        )


@pytest.mark.parametrize("name", WINDOWED)
@pytest.mark.parametrize("kept_reply_tokens", [0, 25, 60])
def test_a_second_turn_reuses_the_first_although_the_reply_is_changed(shrunk_models, name, kept_reply_tokens):
    folder, prompt = shrunk_models(name), tiny.random_tokens(0, 300)
    with engine_on(FASTEST, folder) as engine:
        # Its template ends a prompt with three tokens that the history lacks.
        [reply] = generate(engine, [request_for(prompt, 60, message_ends=(297,))])
        same = (*prompt, *tokens_of(reply)[:kept_reply_tokens]) if kept_reply_tokens else prompt[:297]
        [cached_tokens] = ask(engine, folder, request_for((*same, 300, *tiny.random_tokens(1, 40))))
    assert cached_tokens > len(same) - 2 * 16


def assert_quantised_match(engine, implementation, rounded):
    """The CPU kernels also round a quantised product's inputs to 8 bits, which can change an expert."""
    request = request_for(tiny.random_tokens(0, 40), prompt_logprobs=1)
    errors = logprob_errors(rounded, request, *generate(engine, [request]))
    assert np.median(errors) < 0.05 if implementation == "cpu" else max(errors) < 0.01


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_gpt_oss_as_its_maker_quantised_it(mxfp4_gpt_oss, implementation):
    with engine_on(implementation, mxfp4_gpt_oss.folder) as engine:
        assert_quantised_match(engine, implementation, mxfp4_gpt_oss.rounded)


@pytest.mark.parametrize("ops", ALL_OPS)
def test_its_experts_take_four_and_a_quarter_bits_a_weight(mxfp4_gpt_oss, ops):
    quantised, floats = (load(folder, ops(mx.float32))[1] for folder in mxfp4_gpt_oss)
    float_bits = 32 if ops is MlxOps else 16
    assert floats - quantised == 2 * 8 * 3 * 64 * 128 * (float_bits - 4.25) / 8


def converted_by_mlx_lm(source, target, **options):
    convert(str(source), str(target), dtype="float32", **options)
    tiny.write_tokenizer(target)
    return target


def test_mlx_lms_conversion_of_gpt_oss(mxfp4_gpt_oss, tmp_path):
    with engine_on("mlx", converted_by_mlx_lm(mxfp4_gpt_oss.folder, tmp_path / "model")) as engine:
        assert_quantised_match(engine, "mlx", mxfp4_gpt_oss.rounded)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shrunk.MODELS if name != "gpt-oss"])
def test_mlx_lms_conversions(shrunk_models, name, tmp_path):
    folder, request = shrunk_models(name), request_for(tiny.random_tokens(0, 40), prompt_logprobs=1)
    with engine_on(FASTEST, converted_by_mlx_lm(folder, tmp_path / "floats")) as engine:
        ask(engine, folder, request)
    quantised = converted_by_mlx_lm(folder, tmp_path / "8 bits", quantize=True, q_bits=8, q_group_size=32)
    for implementation in {"mlx", FASTEST}:
        with engine_on(implementation, quantised) as engine:
            assert np.median(logprob_errors(folder, request, *generate(engine, [request]))) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_qwen_in_four_bit_floats(mode, implementation, tmp_path):
    source = tiny.write_model(tmp_path / "source", dtype=torch.float32, **MOE)

    def as_stored(name, values):
        if values.ndim == 1:
            return values
        parts = mx.quantize(mx.array(values.numpy()), mode=mode)
        return torch.tensor(np.array(mx.dequantize(*parts, mode=mode, dtype=mx.float32)))

    tiny.edit_weights(rounded := shutil.copytree(source, tmp_path / "rounded"), as_stored)
    config = json.loads((source / "config.json").read_text())
    older_keys = {"num_experts": MOE["num_experts"], "rope_theta": config["rope_parameters"]["rope_theta"]}
    (source / "config.json").write_text(json.dumps(config | older_keys))  # mlx-lm needs them
    options = {"quantize": True, "q_mode": mode, "quant_predicate": lambda *_: True}
    with engine_on(implementation, converted_by_mlx_lm(source, tmp_path / mode, **options)) as engine:
        assert_quantised_match(engine, implementation, rounded)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_gemma_inside_a_model_that_also_sees(shrunk_models, name, tmp_path):
    source = shrunk_models(name)
    folder = shutil.copytree(source, tmp_path / "model")
    prefix = {"gemma3": "language_model.model.", "gemma4": "model.language_model."}[name]
    weights = {
        key.replace("model.", prefix, 1): each
        for key, each in load_file(source / "model.safetensors").items()
    }
    save_file(weights | {"vision_tower.patch.weight": torch.ones(2, 2)}, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"model_type": name, "text_config": shrunk.config_of(name)})
    )
    with engine_on(FASTEST, folder) as engine:
        ask(engine, source, request_for(tiny.random_tokens(0, 40)))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"hidden_activation": "relu"}, "activation 'relu'"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"layer_types": ["sliding_attention"] * 6}, "window"),
        ("gemma4", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("gemma4", {"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4-small", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ("gpt-oss", {"rope_scaling": None}, "rope_parameters"),
        ("glm", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm", {"attention_bias": True}, "attention_bias"),
        ("deepseek", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek", {"topk_method": "greedy"}, "topk_method"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(shrunk_models, name, changes, words, tmp_path):
    folder = shutil.copytree(shrunk_models(name), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(shrunk.config_of(name, **changes)))
    with pytest.raises(UserError, match=words):
        open_checkpoint(folder)


def test_a_router_that_mlx_lm_would_ignore_too_does_not_go_to_it():
    with pytest.raises(UserError, match="scoring_func"):
        parse_any_config(shrunk.config_of("glm", scoring_func="softmax"), "config.json")


def test_experts_with_a_global_scale_are_refused_by_name():
    scheme = {
        "mode": "nvfp4",
        "model.layers.1.mlp.switch_mlp.up_proj": {"mode": "nvfp4", "global_scale": True},
    }
    with pytest.raises(UserError, match="global_scale"):
        parse_any_config(shrunk.config_of("glm", quantization=scheme), "config.json")


def test_an_overridden_rope_theta_is_that_of_gemmas_full_layers(shrunk_models):
    config = open_checkpoint(shrunk_models("gemma4"), '{"rope_theta": 5e6}').config
    assert [each.rope.theta for each in config.attentions] == [1e4, 1e4, 5e6]


def test_the_disk_cache_lists_and_clears_both_groups_of_layers_as_one_model(shrunk_models, tmp_path):
    sharing = SharingSettings(home=tmp_path / "home")
    with engine_on(FASTEST, shrunk_models("gpt-oss"), sharing=sharing) as engine, contextlib.closing(engine):
        generate(engine, [request_for(tiny.random_tokens(0, 70))])
    (model,) = json.loads(run_command(tmp_path, "cache", "--json").stdout)["models"]
    assert model["files"] > 4
    run_command(tmp_path, "cache", "clear", model["id"])
    assert json.loads(run_command(tmp_path, "cache", "--json").stdout)["used_bytes"] == 0


def test_gemma_refuses_a_type_that_its_activations_overflow(shrunk_models):
    with (
        pytest.raises(UserError, match="bfloat16"),
        engine_on("mlx", shrunk_models("gemma3"), dtype="float16"),
    ):
        pass
