"""An API with its own framing and errors needs only a parser, a writer and its routes."""

import json

import pytest
from starlette.routing import Route

from mlxserve.core.errors import RequestFailedError
from mlxserve.server import app
from mlxserve.server.http import streaming
from mlxserve.server.openai.chat import ChatOptions
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.pipeline import Api, respond
from mlxserve.server.turn import turn_job
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, MODEL, STALL, serve, wait_for
from tests.text.support import smollm_assets

KEY = "sesame"
STREAMED = {"messages": HELLO, "stream": True}


def error_body(error):
    return {"error": str(error)}


def line(value):
    return json.dumps(value) + "\n"


class ParsedLines:
    def __init__(self, body, codec, max_model_len):
        options = parse_body(body, ChatOptions)
        self.job, self.stream = turn_job(options.turn(), codec, max_model_len), options.stream


class LinesWriter:
    """Writes one JSON object on each line, as Ollama does. A line with " long" is sent letter by letter."""

    media_type = "application/x-ndjson"

    def __init__(self, parsed, generation):
        self._generation, self._text = generation, ""

    def frames(self, event):
        text = line({"content": event.piece.content}) if event.piece.content else ""
        return iter(text) if " long" in text else text

    def keep_alive(self):
        return line({"content": ""})

    def ending(self):
        return line(self._summary())

    def failure(self, error):
        return line(error_body(error))

    def add(self, event):
        self._text += event.piece.content

    def whole(self):
        return streaming.json_response({"content": self._text} | self._summary())

    def _summary(self):
        return {"model": self._generation.model.name, "eval_count": self._generation.usage.completion_tokens}


async def chat(request):
    return await respond(request, ParsedLines, LinesWriter)


LINES_API = Api([Route("/lines/chat", chat, methods=["POST"])], error_body, prefix="/lines")


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "APIS", (*app.APIS, LINES_API))
        with serve(TextCodec(smollm_assets()), api_keys=(KEY,)) as endpoint:
            patch.undo()
            endpoint.http.headers["x-api-key"] = KEY
            yield endpoint


@pytest.fixture
def lines(server):
    server.engine.reset()
    yield server
    wait_for(lambda: server.engine.running == 0)


def test_a_writer_decides_every_byte_of_its_stream(lines):
    response = lines.http.post("/lines/chat", json=STREAMED)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    expected = [{"content": "Hi"}, {"content": " there"}, {"model": MODEL, "eval_count": 3}]
    assert response.text == "".join(map(line, expected))


def test_the_same_writer_gives_the_whole_reply(lines):
    response = lines.http.post("/lines/chat", json={"messages": HELLO})
    assert response.json() == {"content": "Hi there", "model": MODEL, "eval_count": 3}


def test_a_stream_that_fails_ends_with_the_writers_error(lines):
    lines.engine.say("Hi", then=RequestFailedError("It broke."))
    response = lines.http.post("/lines/chat", json=STREAMED)
    assert response.text == line({"content": "Hi"}) + line({"error": "It broke."})


def test_the_writers_keep_alive_comes_between_frames_and_never_within_one(lines, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0)
    lines.engine.say("So long", then=STALL)
    with lines.http.stream("POST", "/lines/chat", json=STREAMED) as response:
        contents = (json.loads(text)["content"] for text in response.iter_lines())
        tokens = filter(None, contents)
        assert [next(tokens), next(tokens), next(contents)] == ["So", " long", ""]


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", "/lines/chat", {}, 400),
        ("POST", "/lines/chat", {"x-api-key": "wrong"}, 401),
        ("POST", "/lines/chat", {"Origin": "https://other.example"}, 403),
        ("GET", "/lines/chat", {}, 405),
        ("GET", "/lines/unknown", {}, 404),
    ],
)
def test_every_refusal_has_the_body_of_the_api_that_was_called(lines, method, path, headers, status):
    response = lines.http.request(method, path, json={}, headers=headers)
    assert response.status_code == status
    assert {key: type(value) for key, value in response.json().items()} == {"error": str}


@pytest.mark.parametrize(
    ("path", "headers", "is_anthropic"),
    [
        ("/apiary", {}, False),
        ("/v1/messagesx", {}, False),
        ("/v1/messages", {}, True),
        ("/v1/messages/batches", {}, True),
        ("/v1/chat/completions", {"anthropic-version": "2023-06-01"}, True),
        ("/unknown", {"anthropic-version": "2023-06-01"}, True),
    ],
)
def test_the_other_apis_keep_their_error_bodies(lines, path, headers, is_anthropic):
    body = lines.http.get(path, headers=headers).json()
    assert ("type" in body, "param" in body["error"]) == (is_anthropic, not is_anthropic)
