"""Gemma 4's and Ministral's thinking in each API, through the official SDKs."""

import pytest

from tests.server import agents
from tests.server.support import HELLO, serve, streamed
from tests.text.families import codec_of

THOUGHT, ANSWER = "The user greets me.", "Hello!"
REPLIES = {
    "gemma4": f"<|channel>thought\n{THOUGHT}\n<channel|>{ANSWER}",
    "ministral-3-reasoning": f"[THINK]{THOUGHT}[/THINK]{ANSWER}",
}


@pytest.fixture(scope="module", params=REPLIES)
def server(request):
    with serve(codec_of(request.param)) as endpoint:
        agents.with_room(endpoint).engine.say(REPLIES[request.param])
        yield endpoint


def test_chat(server):
    message = server.chat(reasoning_effort="high").choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, ANSWER)
    chunks = server.chat(reasoning_effort="high", stream=True)
    assert (streamed(chunks, "reasoning_content"), streamed(chunks)) == (THOUGHT, ANSWER)


def test_responses(server):
    fields = {"model": "any", "input": "Hello", "reasoning": {"effort": "high"}}
    with server.sdk.responses.stream(**fields) as stream:
        from_stream = stream.get_final_response()
    for response in (server.sdk.responses.create(**fields), from_stream):
        assert [(item.type, item.content[0].text) for item in response.output] == [
            ("reasoning", THOUGHT),
            ("message", ANSWER),
        ]


def test_messages(server):
    fields = {"model": "any", "max_tokens": 99, "messages": HELLO, "thinking": {"type": "adaptive"}}
    with agents.anthropic_client(server.http.base_url) as client, client.messages.stream(**fields) as stream:
        for message in (stream.get_final_message(), client.messages.create(**fields)):
            thinking, text = message.content
            assert (thinking.thinking, text.text) == (THOUGHT, ANSWER)


def test_a_raw_completion_is_not_split_and_shows_no_special_token(server):
    text = server.complete(max_tokens=99).choices[0].text
    assert text.removeprefix("thought").replace("\n", "") == THOUGHT + ANSWER
