import codecs
import json

import openai
import pytest
from openai.types import ErrorObject

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError
from mlxserve.server.http import body_limits
from tests.server.support import CONTEXT_TOKENS, HELLO, STALL, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {"messages": HELLO, "prompt": "Hello"}
VOCAB_SIZE = 49152


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return ErrorObject.model_validate(response.json()["error"], strict=True)


def user_says(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "messages", []),
        (CHAT, "messages", None),
        (CHAT, "messages", ["Hello"]),
        (CHAT, "messages", [{"role": 7, "content": "Hello"}]),
        (CHAT, "messages", user_says(5)),
        (CHAT, "messages", user_says([{"type": "text"}])),
        (CHAT, "temperature", -1),
        (CHAT, "temperature", "hot"),
        (CHAT, "temperature", 10**400),
        (CHAT, "top_p", 1.5),
        (CHAT, "top_k", -2),
        (CHAT, "min_p", 2),
        (CHAT, "repetition_penalty", 0),
        (CHAT, "presence_penalty", 3),
        (CHAT, "seed", 1.5),
        (CHAT, "n", 0),
        (CHAT, "n", 10**9),
        (CHAT, "max_tokens", 0),
        (CHAT, "max_tokens", True),
        (CHAT, "top_logprobs", 21),
        (CHAT, "top_logprobs", 2),
        (CHAT, "logit_bias", {str(VOCAB_SIZE): 1}),
        (CHAT, "logit_bias", {"-1": 1}),
        (CHAT, "logit_bias", {"word": 1}),
        (CHAT, "logit_bias", {"1": 101}),
        (CHAT, "stop", [1]),
        (CHAT, "stop", ["x"] * 65),
        (CHAT, "stop_token_ids", [VOCAB_SIZE]),
        (CHAT, "chat_template_kwargs", {"messages": []}),
        (CHAT, "response_format", {"type": "yaml"}),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "tools", [{"type": "function", "function": {"name": "a b"}}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "guided_grammar", 5),
        (COMPLETIONS, "prompt", ""),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", ["fine", []]),
        (COMPLETIONS, "prompt", [VOCAB_SIZE]),
        (COMPLETIONS, "prompt", [[1, -1]]),
        (COMPLETIONS, "prompt", [1, "two"]),
        (COMPLETIONS, "prompt", ["a"] * 257),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "min_tokens", 17),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "max_completion_tokens", -5),
        (CHAT, "spaces_between_special_tokens", True),
        ("/tokenize", "prompt", "as well as messages"),
        ("/detokenize", "tokens", [2**40]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named_and_never_reaches_the_engine(api, path, field, value):
    assert field in error_of(api.http.post(path, json=VALID | {field: value})).message
    assert api.engine.requests == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a", "seed": 1e999}', "seed"),
        (b'{"prompt": ' + b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_body(api, content, words):
    assert words in error_of(api.http.post(COMPLETIONS, content=content)).message


def test_a_body_saved_with_a_bom_is_read(api):
    assert api.http.post(CHAT, content=codecs.BOM_UTF8 + json.dumps(VALID).encode()).status_code == 200


def test_an_oversized_body(api):
    assert (
        "MiB" in error_of(api.http.post(CHAT, content=b" " * (body_limits.MAX_BODY_BYTES + 1)), 413).message
    )


def test_a_body_that_never_arrives(api, monkeypatch):
    monkeypatch.setattr(body_limits, "BODY_TIMEOUT_SECONDS", 0.05)
    with api.connect(CHAT, VALID, missing_bytes=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_an_image_is_refused_by_name(api):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\.content\[0\].*only text"):
        api.chat(user_says([image]))


def test_unknown_fields_and_values_that_ask_for_nothing_are_accepted(api):
    reply = api.chat(tools=[], tool_choice="auto", store=False, audio=None, user="me", brand_new={"a": 1})
    assert reply.choices[0].message.content == "Hi there"


def test_a_prompt_longer_than_the_window_gives_both_sizes(api):
    api.complete([5] * (CONTEXT_TOKENS - 1))
    assert api.engine.requests[0].max_tokens == 1
    for size in (CONTEXT_TOKENS, 300):
        error = error_of(api.http.post(COMPLETIONS, json={"prompt": [5] * size, "stream": True}))
        assert error.code == "context_length_exceeded"
        assert f"is {CONTEXT_TOKENS} tokens" in error.message
        assert f"has {size} tokens" in error.message


def test_a_huge_prompt_is_refused_from_its_start(api):
    error = error_of(api.http.post(CHAT, json={"messages": user_says("information " * 500_000)}))
    assert (error.code, "has over" in error.message) == ("context_length_exceeded", True)


def test_unknown_routes_and_methods(api):
    assert "/v1" in error_of(api.http.post("/chat/completions"), 404).message
    assert "Use POST" in error_of(api.http.get(CHAT), 405).message


def test_a_full_queue_asks_the_client_to_come_back(api):
    api.engine.queue_limit = 2
    response = api.http.post(CHAT, json=VALID | {"n": 3, "stream": True})
    assert error_of(response, 503).message == "The queue is full."
    assert int(response.headers["Retry-After"]) > 0


@pytest.mark.parametrize(("kind", "status"), [(RequestFailedError, 500), (EngineUnavailableError, 503)])
def test_an_engine_failure_is_reported_streaming_or_not(api, kind, status):
    api.engine.say("Hi", then=kind("The device is lost."))
    assert error_of(api.http.post(CHAT, json=VALID), status).message == "The device is lost."
    stream = api.sdk.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert next(stream).choices[0].delta.content == "Hi"
    with pytest.raises(openai.APIError, match="The device is lost"):
        next(stream)


def test_a_reply_that_ends_without_a_reason_is_an_error(api):
    api.engine.script = lambda request: [500]
    assert "ended" in error_of(api.http.post(CHAT, json=VALID | {"n": 2}), 500).message


def test_one_failed_choice_cancels_the_others(api):
    scripts = iter([[STALL], [500, RequestFailedError("No.")], [STALL]])
    api.engine.script = lambda request: next(scripts)
    error_of(api.http.post(CHAT, json=VALID | {"n": 3}), 500)
    assert (len(api.engine.requests), api.engine.running) == (3, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_bug_is_logged_and_not_shown_to_the_client(api, caplog, stream):
    api.engine.say("Hi", then=ZeroDivisionError("inner detail"))
    response = api.http.post(CHAT, json=VALID | {"stream": stream}, headers={"Connection": "close"})
    assert "server_error" in response.text
    assert "inner detail" not in response.text
    wait_for(lambda: "inner detail" in caplog.text)
    caplog.clear()
