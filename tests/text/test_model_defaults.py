"""Where a model's defaults come from: its files, its maker, Ollama's Modelfile and the user's flags."""

import json
import logging

import httpx
import pytest

import mlxserve
from mlxserve.catalog import ollama
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.checkpoint.text.assets import read_text_assets
from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.request_defaults import request_defaults
from mlxserve.launcher.summary import startup_summary
from tests import tiny
from tests.catalog.support import add_to_ollama, ollama_layer
from tests.server.support import HELLO
from tests.support import third_party_data
from tests.text.families import source_of
from tests.text.support import qwen_assets, smollm_assets
from tests.to_gguf import convert

QWEN3 = Sampling(temperature=0.6, top_p=0.95, top_k=20)
QWEN3_INSTRUCT = Sampling(temperature=0.7, top_p=0.8, top_k=20)


def assets_of(folder, model_type, template=tiny.TEMPLATE, generation=None):
    tiny.write_tokenizer(folder, template)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_text_assets(folder)


@pytest.mark.parametrize(
    ("config", "family", "expected"),
    [
        ("Qwen3-30B-A3B", "qwen3", QWEN3),
        ("Qwen3-8B", "qwen3", QWEN3),
        ("Qwen3-30B-A3B", "qwen3-thinking-2507", QWEN3),
        ("Qwen3-30B-A3B", "qwen3-instruct-2507", QWEN3_INSTRUCT),
        ("Qwen3-30B-A3B", "qwen3-coder", Sampling(0.7, 20, 0.8, repetition_penalty=1.05)),
        ("Qwen3.5-27B", "qwen3.8", Sampling(1.0, 20, 0.95)),
        ("Qwen3.6-35B-A3B-4bit", "qwen3.6", Sampling(1.0, 20, 0.95)),
        ("gemma-4-26B-A4B", "gemma4", Sampling(1.0, 64, 0.95)),
        ("gpt-oss-20b", "gpt-oss", Sampling()),
        ("GLM-4.7-Flash", "glm-4.7-flash", Sampling(1.0, 0, 0.95)),
        ("Ministral-3-3B", "ministral-3-reasoning", Sampling(0.7, 0, 0.95)),
        ("Ministral-3-3B", "mistral-small-3.2", Sampling(0.15)),
    ],
)
def test_real_configs_and_templates_get_their_makers_values(tmp_path, config, family, expected):
    model_type = json.loads(third_party_data(f"configs/{config}.json").read_text())["model_type"]
    assets = assets_of(tmp_path, model_type, source_of(family))
    assert (assets.sampling, "the maker's advice" in assets.sampling_source) == (expected, True)


@pytest.mark.parametrize(
    ("model_type", "family", "expected"),
    [
        ("llama", "llama", Sampling(0.6, 0, 0.9)),
        ("llama", "mistral-small-3.2", Sampling(0.15)),
        ("llama", "kimi", Sampling()),
        ("granitemoe", "granite", Sampling(0.0)),
        ("qwen2", "qwen2.5", Sampling(0.7, 20, 0.8, repetition_penalty=1.05)),
        ("qwen3_next", "qwen3-coder", Sampling(1.0, 40, 0.95)),
    ],
)
def test_the_template_tells_the_families_of_one_architecture_apart(tmp_path, model_type, family, expected):
    assert assets_of(tmp_path, model_type, source_of(family)).sampling == expected


def test_smollm2_has_a_generation_config_without_sampling():
    assert smollm_assets().sampling == Sampling(temperature=0.2, top_p=0.9)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, QWEN3),
        ({"do_sample": True, "temperature": None}, QWEN3),
        ({"temperature": 1.0}, Sampling()),
        ({"do_sample": False}, Sampling(0.0)),
    ],
)
def test_any_value_in_the_models_own_files_wins(tmp_path, generation, expected):
    assert assets_of(tmp_path, "qwen3_moe", generation=generation).sampling == expected


def test_a_gguf_file_without_sampling_gets_the_makers(tiny_qwen3, tmp_path):
    assert open_checkpoint(convert(tiny_qwen3, tmp_path / "renamed")).text.sampling == QWEN3


@pytest.fixture
def add_model(tmp_path, monkeypatch):
    """Adds a model to a store of Ollama's. All have the same weights, as after `ollama create`."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    def add(name, weights=b"weights", **parts):
        layers = [
            ollama_layer(tmp_path, text.encode(), f"application/vnd.ollama.image.{kind}")
            for kind, text in parts.items()
        ]
        return add_to_ollama(tmp_path, f"registry.ollama.ai/library/{name}/latest", weights, layers)

    return add


def test_ollamas_parameters_are_obeyed_or_named(add_model, caplog):
    parameters = {"temperature": 0.3, "repeat_penalty": 1.1, "presence_penalty": 1.5, "stop": ["User:", ""]}
    parameters |= {"num_predict": 77, "seed": 4, "num_ctx": 2048, "mirostat": 1, "min_p": 9}
    blob = add_model("pirate", params=json.dumps(parameters), system="Talk like a pirate.", messages="[]")
    add_model("plain", params='{"num_predict": -1, "seed": -1}')
    with caplog.at_level(logging.INFO):
        defaults = request_defaults(qwen_assets(), ollama.modelfile("ollama:pirate", blob), ServerFlags())
    assert defaults.sampling == Sampling(0.3, 20, 0.95, 0, 1.1, 1.5, seed=4, repetition_window=64)
    assert (defaults.stop, defaults.max_tokens) == (("User:",), 77)
    assert defaults.system_prompt == "Talk like a pirate."
    assert "its messages, num_ctx 2048, mirostat 1, min_p 9." in caplog.text
    plain = request_defaults(qwen_assets(), ollama.modelfile("plain", blob), ServerFlags())
    assert (plain.sampling, plain.max_tokens, plain.system_prompt) == (QWEN3, None, "")


def test_a_started_server_answers_by_the_modelfile_and_the_keywords(
    add_model, tiny_qwen3, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "home"))
    weights = convert(tiny_qwen3, tmp_path / "tiny.gguf").read_bytes()
    add_model("pirate", weights, params='{"temperature": 5, "num_predict": 12}', system="Arr.")
    with mlxserve.Server("pirate", top_k=1) as server:
        (model,) = httpx.get(server.url.replace("/v1", "/status"), trust_env=False).json()["models"]
        assert model["sampling_defaults"] == {"temperature": 5, "top_p": 0.95, "top_k": 1, "max_tokens": 12}
        answers = [
            server.generate([{"role": "system", "content": system}, *HELLO], temperature=0, max_tokens=12)
            for system in ("Arr.", "Be plain.")
        ]
        with pytest.raises(mlxserve.ServerError, match="cut after 12 tokens") as cut:
            server.generate(HELLO)
        assert cut.value.partial_text == answers[0] != answers[1]


def test_a_copy_from_elsewhere_does_not_take_ollamas_modelfile(add_model, tmp_path):
    add_model("qwen3", system="Talk like a pirate.")
    assert ollama.modelfile("qwen3", tmp_path / "snapshot") is None


def test_damaged_parameters_are_not_passed_over(add_model):
    blob = add_model("pirate", params="{")
    with pytest.raises(UserError, match=r"pirate:latest are missing or damaged\. Pull"):
        ollama.modelfile("pirate", blob)


def test_flags_win_and_the_summary_names_every_source(add_model, tmp_path):
    blob = add_model("pirate", params='{"temperature": 0.3, "top_k": 9}', system="Talk like a pirate.")
    assets, modelfile = assets_of(tmp_path, "qwen3"), ollama.modelfile("pirate", blob)
    flags = ServerFlags(override_generation_config='{"top_k": 5, "max_new_tokens": 8}', system_prompt="Psst")
    summary = startup_summary({"pirate": (None, request_defaults(assets, modelfile, flags))}, "http://here")
    assert (
        "Sampling  temperature 0.3, top-p 0.95, top-k 5, max-new-tokens 8 "
        "(from your settings, over Ollama's Modelfile, over the maker's advice for Qwen3)"
    ) in summary
    assert ("a prompt of 4 characters" in summary, "Psst" in summary) == (True, False)
    assert request_defaults(assets, modelfile, ServerFlags(system_prompt="")).system_prompt == ""
