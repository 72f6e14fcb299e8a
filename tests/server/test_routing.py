"""Several models behind one endpoint."""

import pytest

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.server.model import ServedModel
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, MODEL, ScriptedEngine, serve
from tests.text.support import smollm_assets

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "a"},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def both():
    assets = smollm_assets()
    engine = ScriptedEngine(assets)
    engine.say("From the other")
    codec = TextCodec(assets, "{{ messages[0].content }}")
    other = ServedModel("other", engine, lambda: codec, codec.defaults)
    with serve(TextCodec(assets), [other]) as endpoint:
        yield endpoint, engine


def test_the_name_picks_engine_and_template(both):
    api, _ = both
    assert [card.id for card in api.sdk.models.list()] == [MODEL, "other"]
    for name, text, is_bare in ((MODEL, "Hi there", False), ("other", "From the other", True)):
        reply = api.sdk.chat.completions.create(model=name, messages=HELLO)
        assert (reply.model, reply.choices[0].message.content) == (name, text)
        count = api.http.post("/tokenize", json={"model": name, "messages": HELLO}).json()["count"]
        assert (count == 1) == is_bare
        assert f'mlxserve_latency_seconds_count{{model="{name}"}} 1.0' in api.http.get("/metrics").text


@pytest.mark.parametrize("name", [{}, {"model": "third"}])
@pytest.mark.parametrize("path", BODIES)
def test_a_missing_or_unknown_name_lists_the_models(both, path, name):
    response = both[0].http.post(path, json=BODIES[path] | name)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (404, "model_not_found")
    assert f"{MODEL!r}, 'other'" in error["message"]


def test_health_names_the_model_in_trouble(both, monkeypatch):
    api, other = both
    monkeypatch.setattr(other, "state", "loading")
    monkeypatch.setattr(other, "trouble", "It is loading.")
    assert api.http.get("/health").json()["error"]["message"] == "other: It is loading."
    models = api.http.get("/status").json()["models"]
    assert [(model["state"], model["pid"]) for model in models] == [("ready", 4321), ("loading", 0)]
    assert 'mlxserve_loaded{model="other"} 0.0' in api.http.get("/metrics").text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_stream_that_fails_before_its_first_token_gets_a_status(api, path):
    api.engine.script = lambda request: [EngineUnavailableError("There was no room.")]
    response = api.http.post(path, json=BODIES[path] | {"stream": True})
    assert (response.status_code, response.json()["error"]["message"]) == (503, "There was no room.")
    assert "Retry-After" in response.headers
