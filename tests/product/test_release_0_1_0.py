"""Every name that users of 0.1.0 rely on still exists.

release_0_1_0.toml holds the names. They are what the functions here found in release 0.1.0 itself, which
covers all that its manual shows. A name may leave that file only with a line in CHANGELOG.md.
"""

import inspect
import json
import tomllib
from pathlib import Path

import httpx
import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import mlxserve
from mlxserve.cli.main import app
from tests import tiny
from tests.product.support import running

PROMISED = Path(__file__).with_name("release_0_1_0.toml")
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}
TEXT = {"prompt": "Hello there", "max_tokens": 3, "temperature": 0}
RESPONSE = {"input": "Hi", "max_output_tokens": 16, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = {
    "POST /v1/chat/completions": CHAT | {"logprobs": True, "top_logprobs": 1},
    "POST /v1/chat/completions stream": CHAT | STREAM,
    "POST /v1/completions": TEXT | {"logprobs": 1},
    "POST /v1/completions stream": TEXT | STREAM,
    "POST /v1/messages": CHAT,
    "POST /v1/messages stream": CHAT | {"stream": True},
    "POST /v1/messages/count_tokens": {"messages": CHAT["messages"]},
    "POST /v1/responses stream": RESPONSE | {"stream": True},
    "POST /v1/responses": RESPONSE,
    "GET /v1/responses/{id}": None,
    "DELETE /v1/responses/{id}": None,
    "POST /v1/embeddings": {"input": "Hi"},
    "POST /tokenize": {"prompt": "Hi"},
    "POST /detokenize": {"tokens": [5, 6]},
    "GET /v1/models": None,
    "GET /v1/models/tiny": None,
    "GET /health": None,
    "GET /status": None,
    "GET /": None,
}
BENCH = "--rounds 1 --measures prefill,decode --prefill-tokens 32 --decode-tokens 8"


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    # The keys of a completion's top_logprobs are tokens.
    if not isinstance(value, dict) or prefix == "choices.logprobs.top_logprobs.":
        return set()
    return {
        path for key, item in value.items() for path in (prefix + key, *key_paths(item, f"{prefix}{key}."))
    }


def flags_by_command(command, name="mlxserve"):
    found = {name: {flag for option in command.params for flag in option.opts if flag.startswith("-")}}
    for word, each in getattr(command, "commands", {}).items():
        found |= flags_by_command(each, f"{name} {word}")
    return found


def python_names():
    server = {f"Server.{name}" for name in (*vars(mlxserve.Server), *mlxserve.Server.__annotations__)}
    parameters = {f"Server({name})" for name in inspect.signature(mlxserve.Server).parameters}
    public = {name for name in server if "._" not in name or name.endswith(("__enter__", "__exit__"))}
    return {"python": {name for name in mlxserve.__all__ if getattr(mlxserve, name)} | public | parameters}


def names_in_replies(url):
    found, response_id = {}, None
    with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http:
        for name, body in REQUESTS.items():
            method, path = name.format(id=response_id).split()[:2]
            reply = http.request(method, path, json=body and body | {"model": "tiny"})
            assert reply.status_code == 200, f"{name}: {reply.text}"
            values = [json.loads(line[5:]) for line in reply.text.split("\n") if line.startswith("data: {")]
            if reply.headers.get("content-type", "").startswith("application/json"):
                values = [reply.json()]
            found[name] = key_paths(values)
            response_id = values[0]["id"] if name == "POST /v1/responses" else response_id
        found["an error"] = key_paths(http.post("/v1/chat/completions", json={}).json())
        found["an error of /v1/messages"] = key_paths(http.post("/v1/messages", json={}).json())
        found["GET /metrics"] = {
            f"{family.name}:{family.type}:{label}".rstrip(":")
            for family in text_string_to_metric_families(http.get("/metrics").text)
            for sample in family.samples
            for label in sample.labels.keys() - {"le"} or [""]
        }
    return found


def names_in_json(folder, **commands):
    found, variables = {}, {"MLXSERVE_HOME": str(folder / "home"), "HOME": str(folder)}
    for name, words in commands.items():
        result = CliRunner().invoke(app, [name, *words, "--json"], env=variables, catch_exceptions=False)
        found[f"mlxserve {name} --json"] = key_paths(json.loads(result.stdout))
    return found


def names_of_a_server(folder):
    model = tiny.write_model(folder / ".lmstudio/models/maker/tiny")  # where `list` finds it
    with running(folder, "serve", model, "--served-model-name", "tiny") as server:
        found = names_in_replies(server.url)
        found |= names_in_json(folder, bench=["--url", server.url, *BENCH.split()], ps=[])
    return found | names_in_json(folder, cache=[], list=[], plan=[str(model), "--machine", "m4-max-128"])


def assert_kept(section, found):
    promised = tomllib.loads(PROMISED.read_text("utf-8"))[section]
    assert promised.keys() <= found.keys()
    lost = {place: set(names.split()) - found[place] for place, names in promised.items()}
    assert {place: names for place, names in lost.items() if names} == {}


def test_commands_and_flags():
    assert_kept("commands", flags_by_command(typer.main.get_command(app)))


def test_python_names():
    assert_kept("library", python_names())


def test_routes_json_keys_and_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert_kept("server", names_of_a_server(tmp_path))


@pytest.mark.slow
def test_the_doctors_json(tmp_path):
    assert_kept("doctor", names_in_json(tmp_path, doctor=[]))
