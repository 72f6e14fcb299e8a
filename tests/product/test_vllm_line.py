"""One of vLLM's command lines, on a real server."""

import json

import httpx
import numpy as np
import pytest

from mlxserve.checkpoint.opening import open_model
from mlxserve.core.errors import UserError
from tests import tiny
from tests.product.support import run_command, running
from tests.to_gguf import convert

OVERRIDES = json.dumps({"rope_scaling": tiny.YARN})
PROMPT = tiny.random_tokens(0, 150)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """The same weights, with YaRN in their config."""
    return tiny.write_model(tmp_path_factory.mktemp("scaled"), rope=tiny.YARN)


def line(model, *more):
    return (
        *("--model", model, "--served_model_name", "first", "second", "--seed", 7, "--root-path", "/llm/"),
        *(
            "--dtype",
            "float32",
            "--enable-chunked-prefill",
            "--async-scheduling",
            "--max_model_len",
            "1k",
            *more,
        ),
    )


def sampled(server):
    return [server.complete("a", 12, temperature=1, ignore_eos=True).choices[0].text for _ in range(2)]


def logprob_after_prompt(server):
    reply = server.complete(list(PROMPT), 1, logprobs=0, temperature=0, seed=0)
    return reply.choices[0].logprobs.token_logprobs[0]


def test_it_is_obeyed(tmp_path, plain, scaled):
    expected = [np.max(tiny.reference_logprobs(each, PROMPT)[-1]) for each in (plain, scaled)]
    assert abs(expected[0] - expected[1]) > 0.05
    with running(tmp_path, "serve", *line(plain)) as server:
        texts = sampled(server)
        assert texts[0] != texts[1]
        assert logprob_after_prompt(server) == pytest.approx(expected[0], abs=0.01)
        assert [each["id"] for each in server.get("/llm/v1/models").json()["data"]] == ["first", "second"]
        assert server.client.embeddings.create(model="second", input="a").model == "first"
        assert server.get("/llm").headers["Location"] == "/llm/"
        assert server.get("/llm/dashboard/main.js").is_success
        assert server.get("/llmx/health").status_code == httpx.codes.NOT_FOUND
        assert "--async-scheduling changes nothing" in server.log
        assert "--enable-chunked-prefill is already so" in server.log
    with running(tmp_path, "serve", *line(plain)) as server:
        assert sampled(server) == texts
    # The disk cache now holds this prompt, with the other RoPE.
    with running(tmp_path, "serve", *line(plain, "--hf-overrides", OVERRIDES)) as server:
        assert logprob_after_prompt(server) == pytest.approx(expected[1], abs=0.01)


def test_plan_takes_it(tmp_path, plain):
    overrides = ("--hf-overrides.num_key_value_heads", 2, "--api-key", "a-key", "--port", 9)
    result = run_command(tmp_path, "plan", *line(plain, *overrides), "--json")
    assert json.loads(result.stdout)["models"][0]["max_model_len"] == 1000


def test_plan_sizes_a_model_that_loads_on_demand_beside_the_pinned_ones_only(tmp_path, plain):
    tables = {"a": "pinned", "b": "on-demand", "c": "on-demand"}
    text = "".join(f'[models.{name}]\nmodel = "{plain}"\nload = "{load}"\n' for name, load in tables.items())
    (tmp_path / "server.toml").write_text(text)
    plan = json.loads(run_command(tmp_path, "plan", "--config", "server.toml", "--json").stdout)
    assert plan["weights_bytes"] == 2 * plan["models"][0]["weights_bytes"]
    alone, *beside = (each["kv_capacity_bytes"] for each in plan["models"])
    assert alone > beside[0] == beside[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": tiny.YARN},
        {"rope_parameters": tiny.YARN},
        {"rope_scaling": tiny.YARN, "rope_theta": 1e4},
    ],
)
def test_overrides_give_the_config_that_an_edit_would(tmp_path, plain, scaled, changes):
    expected = open_model(scaled).config.attentions[0].rope
    assert open_model(plain, json.dumps(changes)).config.attentions[0].rope == expected
    assert (
        open_model(convert(plain, tmp_path / "m.gguf"), json.dumps(changes)).config.attentions[0].rope
        == expected
    )


def test_an_override_is_not_outranked_by_the_files_own_spelling(tmp_path, scaled):
    assert open_model(scaled, '{"rope_theta": 500}').config.attentions[0].rope.theta == 500
    nested = tiny.write_model(tmp_path, **tiny.HYBRID)
    inner = json.loads((nested / "config.json").read_text())
    (nested / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": inner}))
    for changes in ({"max_position_embeddings": 99}, {"text_config": {"max_position_embeddings": 99}}):
        assert open_model(nested, json.dumps(changes)).config.max_position_embeddings == 99


def test_a_gguf_model_refuses_an_override_that_its_tensors_fix(tmp_path, plain):
    with pytest.raises(UserError, match="cannot set 'hidden_size' in a GGUF model"):
        open_model(convert(plain, tmp_path / "m.gguf"), '{"hidden_size": 8}')


def test_a_gguf_model_that_has_its_own_scaling_refuses_another(tmp_path, scaled):
    with pytest.raises(UserError, match="has its own"):
        open_model(convert(scaled, tmp_path / "m.gguf"), '{"rope_parameters": {"factor": 32}}')
