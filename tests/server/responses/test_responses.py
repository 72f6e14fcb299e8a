import random
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response

from mlxserve.core.errors import RequestFailedError
from mlxserve.server.responses import writer
from mlxserve.server.responses.tools import OfferedTool
from mlxserve.server.responses.writer import CustomCallItem
from mlxserve.text.tools import Tool
from tests.server import agents
from tests.server.agents import CITY, OPENAI_TOOL, call, prompt, thought
from tests.server.support import HELLO
from tests.text.support import random_split

PATH = "/v1/responses"
BASE = {"model": "gpt-any", "input": "Hello"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
PATCH = '*** Begin Patch\n+print("é\\n")\n+print("Long enough to stream in pieces.")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
TOOLS = [
    OPENAI_TOOL,
    {"type": "custom", "name": "apply_patch", "format": GRAMMAR},
    {"type": "namespace", "name": "moon", "description": "Of the Moon.", "tools": [OPENAI_TOOL]},
]
# The shape of Codex's requests.
AGENT = BASE | {
    "instructions": "Be an agent.",
    "input": [
        {
            "type": "message",
            "id": "m",
            "role": "developer",
            "content": [{"type": "input_text", "text": "Read."}],
        },
        *HELLO,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"city": "Os'},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Rain"}]},
        {"role": "developer", "content": "It is Monday."},
    ],
    "tools": [*TOOLS, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low", "format": {"type": "text"}},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"turn_id": "1"},
}


@pytest.fixture
def server(qwen):
    return agents.with_room(qwen)


def post(server, **fields):
    response = server.http.post(PATH, json=BASE | fields)
    assert response.status_code == 200, response.text
    return Response.model_validate(response.json(), strict=True)


def test_the_sdks_stream_helper_completes_a_tool_loop(server):
    calls = [call(city="Oslo"), call("moon__weather", city="Tycho"), call("apply_patch", input=PATCH)]
    reply = thought("Three things.") + "On it.\n" + "\n".join(calls)
    server.engine.say(reply)
    with server.sdk.responses.stream(model="any", input=HELLO, tools=TOOLS) as stream:
        output = stream.get_final_response().output
    reasoning, _, plain, grouped, custom = output
    assert reasoning.content[0].text == "Three things."
    assert (plain.name, plain.namespace, plain.arguments) == ("weather", None, '{"city": "Oslo"}')
    assert (grouped.name, grouped.namespace) == ("weather", "moon")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", PATCH)
    results = [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": f"ok {c.name}"} for c in output[2:]
    ]
    server.engine.say("Done.")
    with server.sdk.responses.stream(model="any", input=[*HELLO, *output, *results], tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == "Done."
    for words in (reply, "ok apply_patch", "Of the Moon.", "start: hunk+"):
        assert words in prompt(server)


ITEM_EVENTS = {
    "message": "content_part.added (output_text.delta )*output_text.done content_part.done",
    "reasoning": "content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done",
    "summary": "reasoning_summary_part.added (reasoning_summary_text.delta )+reasoning_summary_text.done "
    "reasoning_summary_part.done",
    "function": "(function_call_arguments.delta )+function_call_arguments.done",
    "custom": "(custom_tool_call_input.delta ){2,}custom_tool_call_input.done",
}


@pytest.mark.parametrize(
    ("reply", "fields", "kinds", "status"),
    [
        ("", {}, ["message"], "completed"),
        (thought("Hm.") + "Hi 🦩", {}, ["reasoning", "message"], "completed"),
        (thought("Hm.") + "Hi", {"reasoning": {"summary": "auto"}}, ["summary", "message"], "completed"),
        (f"{call(city='Ås')}\n{call('apply_patch', input=PATCH)}", {}, ["function", "custom"], "completed"),
        ("One two three", {"max_output_tokens": 2}, ["message"], "incomplete"),
        (call(city="Oslo"), {"max_output_tokens": 15}, ["message"], "incomplete"),
    ],
)
def test_a_stream_has_every_event_and_adds_up_to_the_whole(server, reply, fields, kinds, status):
    server.engine.say(reply)
    fields = fields | {"tools": TOOLS}
    events = agents.events(server, PATH, BASE | fields)
    names = " ".join(event["type"].removeprefix("response.") for event in events)
    items = "".join(f"output_item.added {ITEM_EVENTS[kind]} output_item.done " for kind in kinds)
    assert re.fullmatch(f"created in_progress {items}{status}", names)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = Response.model_validate(events[-1]["response"])
    for index, item in enumerate(final.output):
        added, *own, done = [event for event in events if event.get("output_index") == index]
        assert (added["item"]["status"], done["item"]) == ("in_progress", item.to_dict())
        assert {event["item_id"] for event in own} == {item.id}
        parts = done["item"].get("content") or done["item"].get("summary")
        text = parts[0]["text"] if parts else done["item"].get("arguments", done["item"].get("input"))
        assert "".join(event.get("delta", "") for event in own) == text
    assert (final.status, final.output[-1].status) == (status, status)
    varying = {"id": True, "created_at": True, "completed_at": True, "output": {"__all__": {"id", "call_id"}}}
    assert final.model_dump(exclude=varying) == post(server, **fields).model_dump(exclude=varying)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r'{"input": "a\"\\\n\u00e9\ud83e\udda9 z"}', 'a"\\\né🦩 z'),
        ('{"patch": "x"}', '{"patch": "x"}'),
    ],
)
def test_a_custom_input_is_the_same_however_it_is_split(arguments, expected):
    rng = random.Random(0)
    for _ in range(50):
        item = CustomCallItem("c", OfferedTool(Tool("t"), "t"))
        events = [event for text in random_split(rng, arguments) for event in item.add(text)]
        events += item.closing()
        assert "".join(event.get("delta", "") for event in events) == item.json["input"] == expected


def test_a_long_custom_input_is_not_parsed_anew_at_every_token(monkeypatch):
    parsed_chars = []
    parse = writer.custom_input
    monkeypatch.setattr(writer, "custom_input", lambda t: parsed_chars.append(len(t)) or parse(t))
    item = CustomCallItem("c", OfferedTool(Tool("t"), "t"))
    events = [event for text in ['{"input": "', *["word"] * 5000, '"}'] for event in item.add(text)]
    events += item.closing()
    assert "".join(event.get("delta", "") for event in events) == "word" * 5000
    assert sum(parsed_chars) < 200 * 20_000


def test_a_request_like_codexs(server, caplog):
    post(server, **AGENT)
    assert prompt(server).startswith(
        "<|im_start|>system\nBe an agent.\n\nKeep your answers brief.\n\nRead.\n"
    )
    assert thought("Hm.") + call(city="Os") in prompt(server)
    assert prompt(server).endswith("<|im_start|>system\nIt is Monday.<|im_end|>\n<|im_start|>assistant\n")
    assert "web_search" not in prompt(server)
    assert "web_search" in caplog.text


def test_thinking_comes_back_through_encrypted_content_alone(server):
    server.engine.say(thought("Ask about Ås.") + "Hi")
    sealed = post(server, include=["reasoning.encrypted_content"]).output[0].encrypted_content
    items = [*HELLO, {"type": "reasoning", "encrypted_content": sealed}, *AGENT["input"][3:5]]
    post(server, input=items)
    assert thought("Ask about Ås.") in prompt(server)


def test_tools_may_arrive_as_an_item(server):
    post(server, input=[{"type": "additional_tools", "role": "developer", "tools": [OPENAI_TOOL]}, *HELLO])
    assert "Today's weather." in prompt(server)


def test_a_custom_tools_regex_is_in_the_grammar(server):
    tool = {
        "type": "custom",
        "name": "dial",
        "format": GRAMMAR | {"syntax": "regex", "definition": "[0-9]{7}"},
    }
    post(server, tools=[tool])
    assert "[0-9]{7}" in server.engine.requests[0].grammar


def test_usage(server):
    tokens = server.engine.say(thought("One two three") + "Hi")
    server.engine.cached_tokens = 4
    usage = post(server).usage
    assert (usage.input_tokens, usage.output_tokens) == (len(server.engine.requests[0].prompt), len(tokens))
    assert usage.input_tokens_details.cached_tokens == 4
    assert 3 <= usage.output_tokens_details.reasoning_tokens < len(tokens) - 1


def test_the_sdk_parses_a_formatted_reply(server):
    class Place(pydantic.BaseModel):
        city: str

    server.engine.say('{"city": "Oslo"}')
    assert server.sdk.responses.parse(**BASE, text_format=Place).output_parsed == Place(city="Oslo")
    assert "city" in server.engine.requests[0].grammar


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [OPENAI_TOOL]}},
            {"tool_choice": "required"},
        ),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"reasoning": {"effort": "none"}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "name": "place", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ),
        ({"temperature": 0.3, "max_output_tokens": 9}, {"temperature": 0.3, "max_tokens": 9}),
    ],
)
def test_the_engine_gets_the_same_request_as_from_a_chat(server, ours, chats):
    post(server, tools=[OPENAI_TOOL], **ours)
    server.chat(tools=[{"type": "function", "function": OPENAI_TOOL}], **chats)
    assert server.engine.requests[0] == server.engine.requests[1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"input": [{"role": "user", "content": [IMAGE]}]},
            r"input\[0\].content\[0\].*only text",
        ),
        ({"input": [{"type": "computer_call"}]}, "empty"),
        ({"input": []}, "empty"),
        ({"background": True}, "does not implement background"),
        ({"truncation": "middle"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [OPENAI_TOOL, {"type": "custom", "name": "weather"}]}, "Two tools"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "'other'.*not in tools"),
        ({"tool_choice": {"type": "web_search"}}, "web_search"),
        ({"input": "word " * 9000}, r"8192 tokens.*90\d\d tokens"),
    ],
)
def test_a_bad_request_is_named(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.sdk.responses.create(**BASE, stream=True, extra_body=fields)


def test_a_failure_in_mid_stream_ends_the_response(server):
    server.engine.say("Hi", then=RequestFailedError("The device is lost."))
    *_, error, failed = agents.events(server, PATH, BASE)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"]["message"] == "The device is lost."
    with pytest.raises(openai.APIError, match="The device is lost"):
        list(server.sdk.responses.create(**BASE, stream=True))


def test_no_odd_value_is_a_server_error(server):
    rng = random.Random(0)
    statuses = {server.http.post(PATH, json=agents.odd_variant(rng, AGENT)).status_code for _ in range(80)}
    assert statuses == {200, 400}
