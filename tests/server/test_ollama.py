"""Ollama's API, through its official client."""

import json
import math
from dataclasses import replace

import ollama
import pytest

from mlxserve.core.errors import RequestFailedError
from tests.server import agents
from tests.server.support import HELLO, MODEL, STALL, wait_for

TOOL = {"type": "function", "function": {"name": "weather", "parameters": agents.CITY}}


@pytest.fixture
def client(qwen):
    with ollama.Client(str(agents.with_room(qwen).http.base_url)) as client:
        yield client


def test_it_lists_and_shows_its_models(qwen, client):
    assert [each.model for each in client.list().models] == [f"{MODEL}:latest"]
    assert [each.context_length for each in client.ps().models] == [agents.CONTEXT_TOKENS]
    shown = client.show(f"{MODEL}:latest")
    assert shown.capabilities == ["completion", "tools"]
    assert "temperature 0.6" in " ".join(shown.parameters.split())
    assert qwen.http.get("/").text == "Ollama is running"


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_with_thinking_and_a_call(qwen, client, stream):
    tokens = qwen.engine.say(agents.thought("Hm.") + "Wait.\n" + agents.call(city="Oslo"))
    reply = client.chat(MODEL, HELLO, tools=[TOOL], think=True, stream=stream)
    *_, last = parts = list(reply) if stream else [reply]
    assert "".join(each.message.thinking or "" for each in parts).strip() == "Hm."
    assert "".join(each.message.content for each in parts).strip() == "Wait."
    (call,) = (call.function for each in parts for call in each.message.tool_calls or ())
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    assert [each.done for each in parts] == [False] * (len(parts) - 1) + [True]
    assert (last.done_reason, last.eval_count) == ("stop", len(tokens))
    assert last.prompt_eval_count == len(qwen.engine.requests[0].prompt)


def test_results_without_ids_find_their_calls_by_name(qwen, client):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "time")]
    results = [{"role": "tool", "tool_name": name, "content": name.upper()} for name in ("time", "weather")]
    client.chat(MODEL, [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=[TOOL])
    assert agents.prompt(qwen).index("WEATHER") < agents.prompt(qwen).index("TIME")


def test_options_and_a_format_reach_the_engine(qwen, client):
    options = {
        "num_predict": 7,
        "temperature": 0.3,
        "top_k": 5,
        "repeat_penalty": 1.2,
        "num_ctx": 64,
        "num_gpu": 1,
    }
    client.chat(MODEL, HELLO, options=options, format=agents.CITY, think=False)
    (request,) = qwen.engine.requests
    sampling = request.sampling
    assert (request.max_tokens, sampling.temperature, sampling.top_k) == (7, 0.3, 5)
    assert (sampling.repetition_penalty, sampling.repetition_window) == (1.2, 64)
    assert '"city"' in request.grammar


def test_generate_uses_the_template_unless_it_is_raw_or_a_fill(qwen, client):
    first = client.generate(MODEL, "Hello", system="Be brief.", think=False)
    assert first.response == "Hi there"
    assert agents.prompt(qwen).startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello")
    client.generate(MODEL, "Again", context=first.context)
    assert list(qwen.engine.requests[-1].prompt[: len(first.context)]) == first.context
    client.generate(MODEL, "Hello", raw=True)
    assert agents.prompt(qwen) == "Hello"
    client.generate(MODEL, "a", suffix="b")
    assert agents.prompt(qwen) == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"


def test_only_the_newer_route_normalises_embeddings(client):
    assert client.embed(MODEL, ["a", "b"]).embeddings == [pytest.approx([0.6, 0.8])] * 2
    assert client.embeddings(MODEL, "a").embedding == [3, 4]


def test_a_long_input_is_cut_unless_the_request_says_no(qwen, client):
    qwen.engine.info = replace(qwen.engine.info, max_model_len=16)
    assert client.embed(MODEL, "word " * 50).prompt_eval_count == 15
    with pytest.raises(ollama.ResponseError, match="tokens"):
        client.embed(MODEL, "word " * 50, truncate=False)


def test_an_empty_request_loads_or_unloads(qwen, client):
    assert client.generate(MODEL, keep_alive=0).done_reason == "unload"
    assert client.ps().models == []
    assert client.chat(MODEL, keep_alive="1h30m").done_reason == "load"
    wait_for(lambda: (qwen.engine.state, qwen.engine.kept_seconds) == ("ready", 5400))
    client.chat(MODEL, HELLO, keep_alive=-1)
    wait_for(lambda: qwen.engine.kept_seconds == math.inf)


@pytest.mark.parametrize(
    ("call", "status", "cause"),
    [
        (lambda client: client.chat("other", HELLO), 404, "no model 'other'"),
        (lambda client: client.chat(MODEL, HELLO, keep_alive="soon"), 400, "keep_alive"),
        (lambda client: client.pull("other"), 403, "--allow-pull"),
        (lambda client: client.delete(MODEL), 501, "mlxserve rm"),
    ],
)
def test_errors_are_in_ollamas_form(client, call, status, cause):
    with pytest.raises(ollama.ResponseError, match=cause) as caught:
        call(client)
    assert caught.value.status_code == status


def test_an_error_within_a_stream_is_its_last_line(qwen):
    qwen.engine.say("Hi there", then=RequestFailedError("It broke."))
    response = qwen.http.post("/api/chat", json={"model": MODEL, "messages": HELLO})
    assert response.headers["Content-Type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1]) == {"error": "It broke."}


@pytest.mark.parametrize(
    ("path", "body"),
    [("/models/unload", {}), ("/models/load", {}), ("/api/generate", {"keep_alive": 0}), ("/api/pull", {})],
)
def test_a_foreign_page_changes_nothing(qwen, path, body):
    response = qwen.http.post(
        path, json={"model": MODEL} | body, headers={"Origin": "https://example.invalid"}
    )
    assert (response.status_code, qwen.engine.state) == (403, "ready")


def test_a_request_that_ends_within_its_prefill_has_that_time_as_prefill(qwen):
    qwen.engine.script = lambda request: [STALL]

    def requests():
        return qwen.http.get("/status").json()["requests"]

    with qwen.connect("/api/chat", {"model": MODEL, "messages": HELLO}):
        wait_for(lambda: qwen.engine.running)
        qwen.engine.on_prefill(4)
        assert requests()["oldest"][0]["prefilled_tokens"] == 4
    wait_for(lambda: not requests()["open"] and requests()["finished"][0]["status"] != 200)
    assert requests()["finished"][0]["prefill_seconds"] > 0


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/api/embeddings", {"input": ["a", "b"]}, "/api/embed."),
        ("/api/embed", {"input": "a", "truncate": "false"}, "True or False"),
        ("/api/generate", {"prompt": "a", "raw": True, "think": True}, "think needs the chat template"),
    ],
)
def test_a_field_that_could_do_nothing_is_refused(qwen, path, fields, cause):
    response = qwen.http.post(path, json={"model": MODEL} | fields)
    assert (response.status_code, cause in response.json()["error"]) == (400, True)
