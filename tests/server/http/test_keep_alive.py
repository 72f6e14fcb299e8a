import asyncio
import json
import threading

import pytest

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.server.http import streaming
from tests.server import agents
from tests.server.support import HELLO, INFO, STALL, wait_for

# Each route, a body for it, and what its keep-alive begins with.
APIS = {
    "/v1/completions": ({"prompt": "Once"}, ": keep-alive"),
    "/v1/chat/completions": ({"messages": HELLO}, ": keep-alive"),
    "/v1/responses": ({"input": "Hello"}, "event: response.in_progress"),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 9}, "event: ping"),
}


@pytest.fixture
def gate(api, monkeypatch):
    """The engine holds back each output until the test releases this."""
    semaphore, generate = threading.Semaphore(0), api.engine.generate

    async def gated(request, *rest):
        outputs = generate(request, *rest)
        try:
            while True:
                while not semaphore.acquire(blocking=False):
                    await asyncio.sleep(0.001)
                yield await anext(outputs)
        finally:
            await outputs.aclose()

    monkeypatch.setattr(api.engine, "generate", gated)
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    return semaphore


def lines_while_waiting(lines, keep_alive):
    seen = []
    while seen.count(keep_alive) < 3:
        seen.append(next(lines))
    return seen


@pytest.mark.parametrize("path", APIS)
def test_keep_alives_come_before_the_first_token_and_after_it(api, gate, path):
    body, keep_alive = APIS[path]
    with api.http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        before = lines_while_waiting(lines, keep_alive)
        assert not any("choices" in line or "delta" in line for line in before)
        gate.release()
        while '"Hi"' not in next(lines):
            pass
        assert not any("there" in line for line in lines_while_waiting(lines, keep_alive))
        gate.release(2)
        assert any('" there"' in line for line in lines)


def test_the_sdks_read_through_keep_alives(api, gate):
    with api.sdk.responses.stream(model="any", input="Hello") as stream:
        numbers = [next(stream).sequence_number for _ in range(4)]
        gate.release(3)
        numbers += [event.sequence_number for event in stream]
        assert stream.get_final_response().output_text == "Hi there"
    assert numbers == list(range(len(numbers)))
    api.engine.cached_tokens = 16
    with (
        agents.anthropic_client(api.http.base_url) as client,
        client.messages.stream(model="any", messages=HELLO, max_tokens=9) as stream,
    ):
        assert next(stream).type == "message_start"
        gate.release(3)
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.cache_read_input_tokens) == ("Hi there", 16)
    assert message.usage.input_tokens == len(api.engine.requests[-1].prompt) - 16
    chunks = api.sdk.chat.completions.create(model="any", messages=HELLO, stream=True)
    gate.release(3)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi there"


def test_omitted_thinking_shows_progress_beside_the_pings(qwen, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    qwen.engine.say("<think>\nHidden words", then=STALL)
    body = APIS["/v1/messages"][0] | {"stream": True, "thinking": {"type": "adaptive", "display": "omitted"}}
    with qwen.http.stream("POST", "/v1/messages", json=body) as response:
        lines = lines_while_waiting(response.iter_lines(), "event: content_block_delta")
    assert "event: ping" in lines
    assert not any("Hidden" in line for line in lines)


@pytest.mark.parametrize("path", APIS)
def test_an_early_failure_has_its_own_status(api, path):
    api.engine.script = lambda request: [EngineUnavailableError("No room.")]
    assert api.http.post(path, json=APIS[path][0] | {"stream": True}).status_code == 503


@pytest.mark.parametrize("path", APIS)
def test_a_failure_after_a_keep_alive_is_an_event(api, gate, path):
    api.engine.script = lambda request: [EngineUnavailableError("No room.")]
    with api.http.stream("POST", path, json=APIS[path][0] | {"stream": True}) as response:
        gate.release()
        events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    assert [event["error"]["message"] for event in events if "error" in event] == ["No room."]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_a_client_that_leaves_while_it_waits_cancels_its_request(api, monkeypatch, path, stream):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    api.engine.script = lambda request: [STALL]
    with api.connect(path, APIS[path][0] | {"stream": stream}) as connection:
        wait_for(lambda: api.engine.running == 1)
        assert not stream or connection.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: api.engine.running == 0)


@pytest.mark.parametrize("path", APIS)
def test_a_stream_is_kept_alive_while_its_model_first_loads(api, monkeypatch, path):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    api.engine.info, (body, keep_alive) = None, APIS[path]
    with api.http.stream("POST", path, json=body | {"stream": True, "max_tokens": 999}) as response:
        lines = response.iter_lines()
        lines_while_waiting(lines, keep_alive)
        api.engine.info = INFO
        assert any('" there"' in line for line in lines)
    (request,) = api.engine.requests
    assert len(request.prompt) + request.max_tokens == INFO.max_model_len


def test_a_prompt_is_held_to_the_context_of_a_model_that_it_loads(api, monkeypatch):
    async def load(arrived_at):
        return INFO

    api.engine.info = None
    monkeypatch.setattr(api.engine, "describe", load)
    response = api.http.post("/v1/completions", json={"prompt": [5] * INFO.max_model_len, "stream": True})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
