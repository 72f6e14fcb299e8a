"""A tool loop with thinking, for Gemma 4, GLM and gpt-oss, in each API through the official SDKs."""

import json

import pytest

from tests.server import agents
from tests.server.support import HELLO, serve
from tests.text.families import codec_of, tool, written

THOUGHT, RESULT = "I must look it up.", "It is 21 degrees."
ARGUMENTS = {"city": 'The "old" <b>town</b>,\n' * 8}
# What comes before and after the thinking, and the token with which the model waits for a result.
MARKUP = {
    "gemma4": ("<|channel>thought\n", "\n<channel|>", "<|tool_response>"),
    "glm-4.7-flash": ("", "</think>", "<|im_end|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|call|>"),
}
LEAST_PIECES = 20


@pytest.fixture(
    scope="module",
    params=[(family, flipped) for family in MARKUP for flipped in (False, True)],
    ids=lambda param: param[0] + " GGUF" * param[1],
)
def server(request):
    family, _ = request.param
    codec, (opening, closing, end) = codec_of(*request.param), MARKUP[family]
    with serve(codec) as endpoint:
        text = opening + THOUGHT + closing + written(family, ("weather", ARGUMENTS))
        agents.with_room(endpoint).engine.say(text, then=codec.vocabulary.added[end])
        yield endpoint


def shows_the_loop(server):
    texts = (THOUGHT, "<b>town</b>", RESULT)
    places = [*map(agents.prompt(server).find, texts)]
    return 0 < places[0] < places[1] < places[2]


def test_chat(server):
    fields = {"model": "any", "tools": [tool("weather", city={"type": "string"})], "reasoning_effort": "high"}
    with server.sdk.chat.completions.stream(messages=HELLO, **fields) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > LEAST_PIECES
        from_stream = stream.get_final_completion()
    for completion in (from_stream, server.sdk.chat.completions.create(messages=HELLO, **fields)):
        (choice,) = completion.choices
        (call,) = choice.message.tool_calls
        assert (choice.message.reasoning_content, choice.finish_reason) == (THOUGHT, "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    server.sdk.chat.completions.create(messages=[*HELLO, choice.message, result], **fields)
    assert shows_the_loop(server)


def test_responses(server):
    fields = {"model": "any", "tools": [agents.OPENAI_TOOL], "reasoning": {"effort": "high"}}
    with server.sdk.responses.stream(input=HELLO, **fields) as stream:
        assert sum(event.type == "response.function_call_arguments.delta" for event in stream) > LEAST_PIECES
        from_stream = stream.get_final_response()
    for response in (from_stream, server.sdk.responses.create(input=HELLO, **fields)):
        thinking, call = response.output
        assert (thinking.content[0].text, call.name, json.loads(call.arguments)) == (
            THOUGHT,
            "weather",
            ARGUMENTS,
        )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    server.sdk.responses.create(input=[*HELLO, *response.output, result], **fields)
    assert shows_the_loop(server)


def test_messages(server):
    fields = {
        "model": "any",
        "max_tokens": 999,
        "tools": [agents.ANTHROPIC_TOOL],
        "thinking": {"type": "adaptive"},
    }
    with agents.anthropic_client(server.http.base_url) as client:
        with client.messages.stream(messages=HELLO, **fields) as stream:
            from_stream = stream.get_final_message()
        for message in (from_stream, client.messages.create(messages=HELLO, **fields)):
            thinking, call = message.content
            assert (thinking.thinking, call.name, call.input) == (THOUGHT, "weather", ARGUMENTS)
            assert message.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        loop = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        client.messages.create(messages=HELLO + loop, **fields)
    assert shows_the_loop(server)
