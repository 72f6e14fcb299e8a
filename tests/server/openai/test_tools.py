"""Tool calls through the official SDK."""

import json

import openai
import pytest

from tests.server import agents
from tests.server.support import HELLO, streamed
from tests.text.families import tool, written

TOOLS = [tool("weather", city={"type": "string"})]
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Zürich 🦩" + ", by the lake" * 8})]
REPLY = f"<think>\nTwo.\n</think>\n\nLooking.\n{written('qwen3', *CALLS)}"


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_two_calls_stream_with_their_own_index_and_id_and_equal_the_whole(qwen):
    qwen.engine.say(REPLY)
    (whole,) = qwen.chat(tools=TOOLS).choices
    assert (calls_of(whole.message), whole.message.content, whole.finish_reason) == (
        CALLS,
        "Looking.",
        "tool_calls",
    )
    chunks = qwen.chat(tools=TOOLS, stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    starts = [delta for delta in deltas if delta.id]
    assert [(start.index, start.function.name) for start in starts] == [(0, "weather"), (1, "weather")]
    assert starts[0].id != starts[1].id
    assert len(deltas) > 4
    for index, call in enumerate(whole.message.tool_calls):
        assert "".join(d.function.arguments for d in deltas if d.index == index) == call.function.arguments
    assert (streamed(chunks), streamed(chunks, "reasoning")) == ("Looking.", "Two.")
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_the_stream_helper_completes_a_loop_on_one_growing_prompt(qwen):
    messages, tools = list(HELLO), [tool("weather", strict=True, city={"type": "string"})]

    def turn():
        with qwen.sdk.chat.completions.stream(model="any", messages=messages, tools=tools) as stream:
            done = [e.parsed_arguments for e in stream if e.type == "tool_calls.function.arguments.done"]
            return stream.get_final_completion().choices[0], done

    *tokens, _ = qwen.engine.say(REPLY)
    first, done = turn()
    assert done == [arguments for _, arguments in CALLS]
    messages.append(first.message)
    messages += [
        {"role": "tool", "tool_call_id": call.id, "content": "9"} for call in first.message.tool_calls
    ]
    qwen.engine.say("Cold.")
    last, done = turn()
    assert (last.message.content, last.finish_reason, done) == ("Cold.", "stop", [])
    before, after = (request.prompt for request in qwen.engine.requests)
    assert tuple(after[: len(before) + len(tokens)]) == (*before, *tokens)


def test_tokenize_counts_tools_and_hosted_ones_are_left_out(qwen):
    qwen.chat(tools=[*TOOLS, {"type": "web_search"}], reasoning_effort="none")
    body = {"messages": HELLO, "tools": TOOLS, "reasoning_effort": "none"}
    assert qwen.http.post("/tokenize", json=body).json()["tokens"] == list(qwen.engine.requests[0].prompt)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": TOOLS * 2}, "2 tools are named 'weather'"),
        ({"tools": [{"type": "function", "name": "flat"}]}, "should look like"),
        ({"tools": TOOLS, "tool_choice": "any"}, "required"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "dance"}}}, "'dance'"),
        ({"tools": TOOLS, "tool_choice": "required", "min_tokens": 3}, "min_tokens"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
    ],
)
def test_bad_tool_fields_say_what_is_wrong(qwen, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        qwen.chat(**fields)


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_an_image_in_a_result_becomes_a_note(qwen, path):
    def parts(image_type):
        return [{"type": "text", "text": "Saved."}, {"type": image_type}]

    result = {"type": "tool_result", "tool_use_id": "1", "content": parts("image")}
    body = {
        "chat/completions": {"messages": [*HELLO, {"role": "tool", "content": parts("image_url")}]},
        "responses": {"input": [*HELLO, {"type": "function_call_output", "output": parts("input_image")}]},
        "messages": {"messages": [*HELLO, {"role": "user", "content": [result]}], "max_tokens": 9},
    }[path]
    assert qwen.http.post(f"/v1/{path}", json=body).status_code == 200
    assert "Saved.\n[The tool returned an image" in agents.prompt(qwen)
