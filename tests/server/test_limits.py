import json
import socket
from dataclasses import replace

import pytest

from mlxserve.server.http import body_limits, connection
from mlxserve.server.parsing.body import MAX_CONTAINERS, MAX_NESTING, MAX_VALUES
from mlxserve.server.parsing.options import MAX_BIASES, MAX_MESSAGES, MAX_TOOLS
from mlxserve.server.parsing.prompts import MAX_COUNTED_CHARS
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.schema import MAX_FORMAT_CHARS
from tests.server.support import HELLO, INFO, STALL, wait_for

CHAT = "/v1/chat/completions"
LONG = "a" * MAX_FORMAT_CHARS


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def tools(**fields):
    return [{"type": "function", "name": f"f{number}", **fields} for number in range(MAX_TOOLS + 1)]


# A route, what to add to a valid request, and what the refusal says.
EXCESSES = {
    "nesting": (CHAT, lambda: {"a": nested(MAX_NESTING + 2)}, "200 levels"),
    "values": (CHAT, lambda: {"a": "," * MAX_VALUES}, "2,097,152 values"),
    "lists": (CHAT, lambda: {"guided_json": "[]" * MAX_CONTAINERS}, "262,144 objects"),
    "messages": (CHAT, lambda: {"messages": HELLO * (MAX_MESSAGES + 1)}, "at most 10000"),
    "items": ("/v1/responses", lambda: {"input": HELLO * (2 * MAX_MESSAGES + 1)}, "at most 20000"),
    "tools": (CHAT, lambda: {"tools": tools()}, "at most 1024"),
    "grouped tools": (
        "/v1/responses",
        lambda: {"tools": [{"type": "namespace", "name": "n", "tools": tools()}]},
        "at most 1,024",
    ),
    "biases": (CHAT, lambda: {"logit_bias": dict.fromkeys(range(MAX_BIASES + 1), 1)}, "at most 65536"),
    "schema": ("/v1/completions", lambda: {"prompt": "a", "guided_json": {"const": LONG}}, "131,072"),
    "regex": (CHAT, lambda: {"guided_regex": f"{LONG}+"}, "131,072"),
    "choices": (CHAT, lambda: {"guided_choice": [LONG, "b"]}, "131,072"),
    "copies": ("/v1/completions", lambda: {"prompt": [5] * 20_000, "n": 256}, "4,194,304"),
    "count": (
        "/v1/messages/count_tokens",
        lambda: {"system": "a" * MAX_COUNTED_CHARS},
        "4,194,304",
    ),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_an_excess_is_refused_with_its_limit(api, name):
    path, fields, words = EXCESSES[name]
    api.engine.info = replace(INFO, max_model_len=32768)
    response = api.http.post(path, json={"messages": HELLO, "input": "Hello"} | fields())
    assert response.status_code in (400, 413)
    assert words in response.json()["error"]["message"]
    assert api.engine.requests == []


def test_the_stated_nesting_is_taken(api):
    assert api.http.post(CHAT, json={"messages": HELLO, "a": nested(MAX_NESTING - 1)}).status_code == 200


def test_a_body_is_refused_by_its_stated_or_its_real_size(api):
    with api.connect(CHAT, {}, missing_bytes=body_limits.MAX_BODY_BYTES) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    pieces = [b" " * (1 << 20)] * ((body_limits.MAX_BODY_BYTES >> 20) + 1)
    assert api.http.post(CHAT, content=iter(pieces)).status_code == 413


def test_only_the_start_of_a_huge_prompt_is_tokenised(api, monkeypatch):
    sizes, encode = [], TextCodec.encode_packed
    monkeypatch.setattr(TextCodec, "encode_packed", lambda *args: sizes.append(len(args[1])) or encode(*args))
    response = api.http.post("/v1/completions", json={"prompt": "information " * 1_000_000})
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(sizes) < 100_000


@pytest.mark.parametrize("n", [1, 2])
def test_a_client_that_stops_reading_stops_its_reply_and_is_dropped(api, monkeypatch, n):
    written = []

    def endless(request):
        while True:
            written.append(500)
            yield 500

    monkeypatch.setattr(connection, "STUCK_SECONDS", 0.3)
    api.engine.info, api.engine.script = replace(INFO, max_model_len=1 << 20), endless
    body = {"messages": HELLO, "stream": True, "n": n, "logprobs": True, "top_logprobs": 20}
    with api.connect(CHAT, body) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_for(lambda: written and api.engine.running == 0)
    assert len(written) < 20_000


def test_a_silent_client_is_dropped_but_not_one_that_waits_for_the_engine(api, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)
    api.engine.script = lambda request: [STALL]
    with api.connect(CHAT, {"messages": HELLO}):
        for _ in range(3):
            with socket.create_connection(("127.0.0.1", api.port), timeout=10) as silent:
                silent.sendall(b"POST / HT")
                assert silent.recv(1) == b""
        assert api.engine.running == 1
