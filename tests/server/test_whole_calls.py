"""A call is whole or it cannot be run, as the official SDKs see it."""

import json
from dataclasses import replace

import anthropic
import openai
import pytest
from pydantic_core import from_json

from mlxserve.core.errors import RequestFailedError
from mlxserve.server.http import streaming
from tests.server import agents
from tests.server.support import HELLO, STALL
from tests.text.families import tool
from tests.text.support import ids

TEXT = "A line of the file. " * 10
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}, "append": {"type": "boolean"}}}
WHOLE = agents.call("write", input=TEXT + "THE END", append=True)
OTHER = agents.call("write", input="other")
BROKEN = {
    "a quote": WHOLE.replace("THE END", 'say "hi"'),
    "a quote and a brace": WHOLE.replace("THE END", 'print("}")'),
    "the end of the turn": WHOLE[: WHOLE.index("true")],
}
CUTS = ["max_tokens", "the context"]
FAULTS = [*BROKEN, *CUTS, "the engine"]
CHAT_TOOLS = [tool("write", **SCHEMA["properties"])]
RESPONSES_TOOLS = {
    "function": {"type": "function", "name": "write", "parameters": SCHEMA},
    "custom": {"type": "custom", "name": "write"},
}


@pytest.fixture
def served(qwen):
    return agents.with_room(qwen)


def script(endpoint, fault):
    """Make the engine write a long call that the fault ends late, and return max_tokens."""
    engine = endpoint.engine
    start = ids(engine.assets, WHOLE[: WHOLE.index(" true")])
    if fault in BROKEN:
        engine.say(BROKEN[fault])
    elif fault == "the engine":
        engine.script = lambda request: [*start, RequestFailedError("The GPU failed.")]
    elif fault == "the context":
        engine.script = lambda request: [
            *ids(engine.assets, "\n") * (request.max_tokens - len(start)),
            *start,
        ]
        engine.info = replace(engine.info, max_model_len=400)
    else:
        engine.say(WHOLE)
        return len(start)
    return 999


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_anthropics_tool_runner_writes_no_half_file(served, fault, stream):
    written = []

    @anthropic.beta_tool
    def write(input: str = "", append: bool = False) -> str:
        """Write the file."""
        written.append(input)
        return "Done."

    max_tokens = script(served, fault)
    with agents.anthropic_client(served.http.base_url) as client:
        runner = client.beta.messages.tool_runner(
            model="any", messages=HELLO, max_tokens=max_tokens, tools=[write], stream=stream, max_iterations=1
        )
        if fault == "the engine":
            with pytest.raises(anthropic.APIError, match="The GPU failed"):
                runner.until_done()
        else:
            message = runner.until_done()
            assert [block.type for block in message.content] == ["text"]
            assert TEXT in message.content[0].text
            assert (message.stop_reason == "max_tokens") == (fault in CUTS)
    assert written == []


def test_the_eager_tool_runner_runs_only_the_whole_call_beside_a_broken_one(served):
    written = []

    @anthropic.beta_tool
    def write(input: str, append: bool = False) -> str:
        """Write the file."""
        written.append(input)
        return "Done."

    served.engine.say(f"{BROKEN['a quote']}\n{OTHER}")
    with agents.anthropic_client(served.http.base_url) as client:
        fields = {"model": "any", "messages": HELLO, "max_tokens": 999, "max_iterations": 1}
        client.beta.messages.tool_runner(
            **fields, tools=[write], stream=True, run_tools_eagerly=True
        ).until_done()
    assert written == ["other"]


@pytest.mark.parametrize("fault", FAULTS[:-1])
def test_a_whole_reply_has_only_the_text_of_such_a_call(served, fault):
    max_tokens = script(served, fault)
    (choice,) = served.chat(tools=CHAT_TOOLS, max_tokens=max_tokens).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length" if fault in CUTS else "stop")
    assert TEXT in choice.message.content
    for offer in RESPONSES_TOOLS.values():
        response = served.sdk.responses.create(
            model="any", input="Hi", tools=[offer], max_output_tokens=max_tokens
        )
        assert [item.type for item in response.output] == ["message"]
        assert TEXT in response.output_text


@pytest.mark.parametrize("fault", FAULTS)
def test_a_streamed_chat_fails_or_leaves_arguments_beyond_repair(served, fault):
    fields = {"model": "any", "messages": HELLO, "tools": CHAT_TOOLS, "max_tokens": script(served, fault)}
    with served.sdk.chat.completions.stream(**fields) as stream:
        if fault in CUTS:
            stream.until_done()
            (choice,) = stream.current_completion_snapshot.choices
            assert choice.finish_reason == "length"
            with pytest.raises(ValueError, match="at line 1"):
                from_json(choice.message.tool_calls[0].function.arguments, allow_partial="trailing-strings")
        else:
            with pytest.raises(openai.APIError, match=r"'write'.*must not be run|The GPU failed"):
                stream.until_done()
        assert TEXT in stream.current_completion_snapshot.choices[0].message.tool_calls[0].function.arguments


@pytest.mark.parametrize("kind", RESPONSES_TOOLS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_streamed_response_never_reports_such_a_call_done(served, fault, kind):
    body = {"input": "Hi", "tools": [RESPONSES_TOOLS[kind]], "max_output_tokens": script(served, fault)}
    *events, last = agents.events(served, "/v1/responses", body)
    assert TEXT in "".join(event.get("delta", "") for event in events)
    assert [event["type"] for event in events if event["type"].endswith(".done")] == []
    assert last["type"] == ("response.incomplete" if fault in CUTS else "response.failed")
    assert last["response"]["output"] == []
    if fault in CUTS:
        with served.sdk.responses.stream(model="any", **body) as stream:
            assert list(stream)[-1].response.output == []


def test_a_tool_that_was_not_offered_is_a_call_in_every_api(served):
    served.engine.say(agents.call("dance", style="tango"))
    (call,) = served.chat(tools=CHAT_TOOLS).choices[0].message.tool_calls
    (item,) = served.sdk.responses.create(model="any", input="Hi", tools=[agents.OPENAI_TOOL]).output
    with agents.anthropic_client(served.http.base_url) as client:
        message = client.messages.create(
            model="any", messages=HELLO, max_tokens=99, tools=[agents.ANTHROPIC_TOOL]
        )
    (block,) = message.content
    assert {call.function.name, item.name, block.name} == {"dance"}
    assert (
        json.loads(call.function.arguments) == json.loads(item.arguments) == block.input == {"style": "tango"}
    )


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [
        (
            "/v1/messages",
            {"messages": HELLO, "max_tokens": 999, "tools": [agents.ANTHROPIC_TOOL]},
            "content_block_delta",
        ),
        ("/v1/responses", {"input": "Hi", "tools": [agents.OPENAI_TOOL]}, "response.in_progress"),
    ],
)
def test_a_call_that_is_held_back_keeps_real_events_coming(served, monkeypatch, path, body, event):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.005)
    served.engine.say(WHOLE[: WHOLE.index("line")], then=STALL)
    seen = []
    with served.http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        while seen.count(f"event: {event}") < 3:
            seen.append(next(lines))
    assert not any("write" in line for line in seen)
