"""Every sequence carries its sender, its priority and a cache salt that is the sender's own."""

import json
import logging
from dataclasses import replace

import pytest

from mlxserve.server.http.access import NamedKey
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, INFO, serve, wait_for
from tests.text.support import smollm_assets

BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "n": 2},
    "/v1/completions": {"prompt": ["one", "two"]},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    "/v1/embeddings": {"input": ["one", "two"]},
}


@pytest.fixture(scope="module")
def team():
    keys = (NamedKey("key-of-ann", "ann"), NamedKey("key-of-bob", "bob"))
    with serve(TextCodec(smollm_assets()), api_keys=keys) as endpoint:
        yield endpoint


def sent(endpoint, path, name="ann", **fields):
    """Return the origin and the salt that all sequences of one request have."""
    endpoint.engine.reset()
    response = endpoint.http.post(path, json=BODIES[path] | fields, headers={"x-api-key": f"key-of-{name}"})
    assert response.status_code == 200, response.text
    (stamp,) = {(request.origin, request.cache_salt) for request in endpoint.engine.requests}
    return stamp


@pytest.mark.parametrize("path", BODIES)
def test_sequences_carry_their_client_request_and_priority(team, path):
    (first, _), (second, _) = sent(team, path, priority=-3), sent(team, path, "bob")
    assert (first.client, first.priority, second.client, second.priority) == ("ann", -3, "bob", 0)
    assert first.group != second.group


@pytest.mark.parametrize("path", BODIES)
def test_each_key_has_salts_of_its_own(team, api, path):
    salts = [sent(team, path, name, cache_salt=salt)[1] for name in ("ann", "bob") for salt in ("", "a")]
    assert len(set(salts)) == 4
    assert sent(team, path)[1] == salts[0]
    assert sent(api, path, cache_salt="a")[1] == "a"


def test_a_server_without_keys_cannot_be_given_the_salt_of_a_key(team, api):
    _, salt = sent(team, "/v1/completions")
    api.http.post("/v1/completions", content=json.dumps({"prompt": "one", "cache_salt": salt}))
    assert [request.cache_salt == salt for request in api.engine.requests] == [False]


@pytest.mark.parametrize("priority", ["high", 1.5, 1 << 63])
@pytest.mark.parametrize("path", BODIES)
def test_a_priority_is_an_integer(api, path, priority):
    response = api.http.post(path, json=BODIES[path] | {"priority": priority})
    assert (response.status_code, "priority" in response.text) == (400, True)


def test_the_choices_of_a_prompt_share_it(api):
    api.complete([500, 600], n=3)
    assert len({id(request.prompt) for request in api.engine.requests}) == 1


def test_a_cache_miss_is_explained_only_within_a_key(team, caplog):
    caplog.set_level(logging.INFO, "mlxserve.server.monitoring.cache_misses")
    team.engine.reset()
    team.engine.info = replace(INFO, max_model_len=4096, prefix_caching=True)
    for name, top, words in (("ann", "a", 500), ("bob", "a", 600), ("bob", "b", 600)):
        messages = [{"role": "system", "content": top}, {"role": "user", "content": "word " * words}]
        headers = {"x-api-key": f"key-of-{name}"}
        team.http.post("/v1/chat/completions", json={"messages": messages}, headers=headers)

    def misses():
        return [message for message in caplog.messages if "prefix cache miss" in message]

    wait_for(lambda: any("in message 1 of 2 (system)" in message for message in misses()))
    assert len(misses()) == 1
