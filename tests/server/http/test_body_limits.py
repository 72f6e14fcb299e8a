"""Bodies and their preparation stay within what the request has reserved."""

import contextlib
import gzip
import json
import random
import tracemalloc
from dataclasses import replace

import pytest

from mlxserve.core.units import MIB
from mlxserve.server.http.errors import ApiError
from mlxserve.server.memory import RequestMemory
from mlxserve.server.parsing import body as bodies
from mlxserve.server.parsing.body import MAX_NESTING, model_named_in, parse_json
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, INFO, STALL, serve, wait_for
from tests.text.support import qwen_assets

CHAT = "/v1/chat/completions"
WORDS = "many words, and few of them alike\n"


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def wide(size):
    """Python stores all of it in four bytes a character."""
    return WORDS * (size // len(WORDS)) + "😀"


def tools(count):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefgh"}}
    return [{"type": "function", "name": f"f{n}", "strict": True, "parameters": schema} for n in range(count)]


# For each kind of body that costs most: its route, and what is added to a valid one to make it so large.
COSTLIEST = {
    "text": (CHAT, lambda size: said(wide(size))),
    "text of Messages": ("/v1/messages", lambda size: said(wide(size))),
    "text of Responses": ("/v1/responses", lambda size: {"input": wide(size)}),
    "instructions": ("/v1/responses", lambda size: {"instructions": wide(size)}),
    "text to count": ("/v1/messages/count_tokens", lambda size: said(wide(size))),
    "text to embed": ("/v1/embeddings", lambda size: {"input": [wide(size // 64)] * 64}),
    "digits": ("/tokenize", lambda size: said("1 " * (size // 2)) | {"return_token_strs": True}),
    "echo": ("/v1/completions", lambda size: {"prompt": "1 " * (size // 8), "echo": True}),
    "ids": ("/v1/completions", lambda size: {"prompt": [999] * (size // 4)}),
    "short tokens": ("/detokenize", lambda size: {"tokens": [16] * (size // 3)}),
    "long tokens": ("/detokenize", lambda size: {"tokens": [56940] * (size // 24) + [141334]}),
    "fields": (CHAT, lambda size: {f"{number:x}": 999 for number in range(size // 12)}),
    "parts": (CHAT, lambda size: {"messages": [*said([{"type": "x"}] * (size // 20))["messages"], *HELLO]}),
    "calls": (
        CHAT,
        lambda size: {
            "messages": [
                {"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * (size // 40)},
                *HELLO,
            ]
        },
    ),
    "messages": (CHAT, lambda size: {"messages": [{"role": "user", "content": ""}] * min(size // 32, 9999)}),
    "tools": ("/v1/responses", lambda size: {"tools": tools(min(size // 1000, 1024))}),
}


def content_of(kind, size):
    path, fields = COSTLIEST[kind]
    valid = {"input": "Hello"} if path in ("/v1/responses", "/v1/embeddings") else {"messages": HELLO}
    if path not in ("/v1/embeddings", "/detokenize"):
        valid["max_tokens"] = 1
    return path, json.dumps(valid | fields(size), separators=(",", ":"), ensure_ascii=False).encode()


@pytest.fixture
def reserved(monkeypatch):
    """Every sum that the reservations have had."""
    sums, book = [0], RequestMemory._book

    def noting(memory, *arguments):
        book(memory, *arguments)
        sums.append(memory.held_bytes - memory.room.lasting_bytes)

    monkeypatch.setattr(RequestMemory, "_book", noting)
    return sums


@pytest.fixture(scope="module")
def codec():
    return TextCodec(qwen_assets())


@pytest.mark.parametrize("size", [30_000, pytest.param(MIB, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", COSTLIEST)
def test_a_request_takes_no_more_than_it_reserves(qwen, reserved, kind, size):
    qwen.engine.info = replace(INFO, max_model_len=1 << 22)
    path, warming = content_of(kind, 1000)
    qwen.http.post(path, content=warming)
    path, content = content_of(kind, size)
    reserved.clear()
    tracemalloc.start()
    try:
        with qwen.http.stream("POST", path, content=content) as response:
            assert response.status_code == 200, response.read()
            assert sum(map(len, response.iter_raw()))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < max(reserved)
    wait_for(lambda: reserved[-1] == 0)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_queued_request_holds_its_tokens_and_not_its_text(qwen, reserved, path):
    qwen.engine.info, qwen.engine.script = replace(INFO, max_model_len=1 << 22), lambda request: [STALL]
    text = "information " * 20_000
    fields = {"input": text, "store": False} if path == "/v1/responses" else said(text)
    body = fields | {"max_tokens": 1}
    with contextlib.ExitStack() as stack:
        stack.enter_context(qwen.connect(path, body))
        wait_for(lambda: qwen.engine.running == 1)
        before_bytes = reserved[-1]
        stack.callback(tracemalloc.stop)
        tracemalloc.start()
        stack.enter_context(qwen.connect(path, body))
        wait_for(lambda: qwen.engine.running == 2)
        assert tracemalloc.get_traced_memory()[0] < min(len(text), reserved[-1] - before_bytes)
        assert reserved[-1] - before_bytes < 4 * len(text)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_what_cannot_fit_is_refused_before_it_is_parsed(codec, monkeypatch, compress):
    parsed, headers = [], {"Content-Encoding": "gzip"} if compress is gzip.compress else {}
    monkeypatch.setattr(bodies, "without_lone_surrogates", lambda text: parsed.append(text) or text)
    paths = {path for path, _ in COSTLIEST.values()}
    with serve(codec, room_bytes=16 * MIB) as server:
        for fields in ({"a": " " * 9 * MIB}, {"a": " " * MIB}, {"a": [{}] * 10_000}):
            content = compress(json.dumps(fields).encode())
            for path in paths:
                response = server.http.post(path, content=content, headers=headers)
                assert (response.status_code, "--memory-limit" in response.text) == (413, True), path
        assert parsed == []
        assert server.chat().choices[0].message.content == "Hi there"
        wait_for(lambda: server.app.state.request_memory.held_bytes == 0)


def test_bodies_that_are_still_arriving_leave_room_for_a_small_request(codec):
    with serve(codec, room_bytes=12 * MIB) as server, contextlib.ExitStack() as stack:
        memory = server.app.state.request_memory
        for count in range(1, 4):
            stack.enter_context(server.connect(CHAT, {"a": " " * MIB}, missing_bytes=1))
            wait_for(lambda count=count: memory.held_bytes > count * MIB - 1)
        response = server.http.post(CHAT, json={"messages": HELLO, "a": " " * 2 * MIB})
        assert (response.status_code, "Retry-After" in response.headers) == (503, True)
        assert server.chat().choices[0].message.content == "Hi there"
        stack.close()
        wait_for(lambda: memory.held_bytes == 0)


def random_value(rng, depth):
    words = ["model", '"model":"x"', "{", "]", "\\", '"', "é😀", ""]
    match rng.randrange(5 if depth else 3):
        case 0:
            return rng.choice(words)
        case 1:
            return rng.choice([None, True, -1, 2**70, 1.5e300])
        case 2:
            return "".join(rng.choices(words, k=3))
        case 3:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {rng.choice(words): random_value(rng, depth - 1) for _ in range(rng.randrange(4))}


def test_the_search_for_the_model_and_both_parsers_agree(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(bodies, "_MOST_VALUES_AT_ONCE", 4)
    for _ in range(500):
        value = {name: random_value(rng, 3) for name in rng.sample(["model", "a", '"model', "b"], 3)}
        text = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode()
        assert parse_json(text) == value
        assert model_named_in(text) == (name if isinstance(name := value.get("model"), str) else None)


@pytest.mark.parametrize("values_at_once", [0, 1 << 20])
def test_both_parsers_refuse_the_same(monkeypatch, values_at_once):
    monkeypatch.setattr(bodies, "_MOST_VALUES_AT_ONCE", values_at_once)
    deepest = b"[" * MAX_NESTING + b"1" + b"]" * MAX_NESTING
    assert parse_json(deepest)
    for text in (
        b"[[%b]]" % deepest,
        b"[NaN]",
        b"[1,]",
        b'["\xff"]',
        b'["\n"]',
        b"[]]",
        b"[%b]" % (b"1" * 5000),
    ):
        with pytest.raises(ApiError, match="not valid JSON"):
            parse_json(text)


def test_a_body_is_parsed_once_to_find_its_model_and_its_fields(api, monkeypatch):
    parsed = []
    monkeypatch.setattr(bodies, "without_lone_surrogates", lambda text: parsed.append(text) or text)
    assert api.http.post("/v1/embeddings", json={"input": "Hello", "model": "maker/model"}).status_code == 200
    assert sum(b"Hello" in text for text in parsed) == 1
