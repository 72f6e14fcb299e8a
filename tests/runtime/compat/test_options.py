"""Options that mlx-lm's classes would ignore are obeyed, against transformers, or refused by name."""

import json

import pytest
from transformers import CONFIG_MAPPING

from mlxserve.checkpoint.compat.config import CompatConfig, architectures, parse_any_config
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.runtime.compat.options import ignored_options
from mlxserve.sizing.preflight import refuse_unrunnable
from tests import tiny
from tests.runtime.compat.support import start
from tests.runtime.support import generate, logprob_errors
from tests.support import third_party_data

SMALL = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64, "pad_token_id": 0}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 6,
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    "partial_rotary_factor": 0.75,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}


def worst_error(folder, prompt_tokens=30, **settings):
    engine, info = start("mlx", folder, **settings)
    request = Request(
        tiny.random_tokens(0, prompt_tokens), 4, Sampling(temperature=0), logprobs=2, prompt_logprobs=0
    )
    return max(logprob_errors(folder, request, generate(engine, [request])[0])), info


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("glm4_moe", {"rope": tiny.YARN | {"partial_rotary_factor": 0.5}, "n_routed_experts": 4, **EXPERTS}),
        ("glm", {"rope": {"partial_rotary_factor": 0.5}}),
        ("cohere2", {"layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": True}),
        ("gemma", {"rope": {"rope_type": "linear", "factor": 4.0}, "tie_word_embeddings": True}),
        ("mistral", {"rope": {"rope_type": "yarn", "factor": 4.0}, "sliding_window": 1024}),
        ("ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32}),
        (
            "jamba",
            {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        ),
    ],
)
def test_what_the_class_gets_wrong_is_mended(tmp_path, model_type, settings):
    assert worst_error(tiny.write_model(tmp_path, model_type, **SMALL | settings))[0] < 0.02


def test_longrope_takes_the_factors_for_the_context(tmp_path):
    """As in Phi-4-mini, which is trained on a short context and has other factors beyond it."""
    folder = tiny.write_model(tmp_path, "phi3", rope=LONGROPE, original_max_position_embeddings=48, **SMALL)
    error, info = worst_error(folder)
    assert (error < 0.02, info.max_model_len) == (True, 48)
    error, info = worst_error(folder, prompt_tokens=60, max_model_len=100)
    assert (error < 0.02, info.max_model_len) == (True, 100)


def usual_values(model_type, **changes):
    values = CONFIG_MAPPING[model_type]().to_dict()
    if model_type == "ministral3":  # only its FP8 takes it to the compat runner
        values |= FP8
    return values | dict.fromkeys(values.keys() & {"num_hidden_layers", "n_layer"}, 2) | changes


def ignored_in(values):
    return list(ignored_options(parse_any_config(values, "config.json")))


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mistral", "hidden_act", "gelu"),
        ("mistral", "hidden_act", "mish"),
        ("ministral3", "hidden_act", "relu"),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("olmoe", "clip_qkv", 8.0),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("deepseek_v3", "rope_interleave", False),
        ("qwen2_moe", "norm_topk_prob", True),
        ("mixtral", "partial_rotary_factor", 0.5),
    ],
)
def test_an_ignored_option_is_found_and_its_usual_value_is_not(model_type, key, value, caplog):
    assert ignored_in(usual_values(model_type)) == []
    assert ignored_in(usual_values(model_type, **{key: value})) == [f"{key} = {value!r}"]
    assert "could not be tried" not in caplog.text


def test_the_refusal_needs_only_the_config(tmp_path):

    values = usual_values("gemma2", rope_scaling={"rope_type": "linear", "factor": 4.0})
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(
        UserError, match=r"maker/model/config\.json: RoPE scaling of the type 'linear' with factor"
    ):
        refuse_unrunnable(tmp_path, "maker/model")


@pytest.mark.parametrize(
    "name", ["GLM-4.7-Flash", "Ministral-3-3B", "gemma-3-1b", "gemma-4-26B-A4B", "gpt-oss-20b"]
)
def test_a_makers_config_has_nothing_ignored(name, caplog):
    values = json.loads(third_party_data(f"configs/{name}.json").read_text())
    assert ignored_in(values | FP8 if name == "Ministral-3-3B" else values) == []
    assert "could not be tried" not in caplog.text


@pytest.mark.slow
def test_no_usual_config_of_transformers_is_taken_for_ignored(caplog):
    found = {}
    # transformers' pixtral is only a vision tower, and mlx-lm's olmo needs another package.
    for kind in (architectures().keys() & set(CONFIG_MAPPING.keys())) - {"pixtral", "olmo"}:
        config = parse_any_config(CONFIG_MAPPING[kind]().to_dict(), kind)
        if isinstance(config, CompatConfig):
            found[kind] = list(ignored_options(config))
    assert len(found) - caplog.text.count("could not be tried") > 40
    assert {kind: options for kind, options in found.items() if options} == {}
