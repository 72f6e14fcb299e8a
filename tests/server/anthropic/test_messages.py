import random
import re

import anthropic
import pytest

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.server.anthropic.request import CountRequest
from tests.server import agents
from tests.server.agents import ANTHROPIC_TOOL, CITY, call, prompt, thought
from tests.server.support import HELLO

PATH = "/v1/messages"
BASE = {"model": "claude-any", "max_tokens": 32000, "messages": HELLO}
THINKING = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def after_a_call(content, **more):
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **more}
    return [*HELLO, {"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}]


# The shape of Claude Code's requests.
AGENT = BASE | {
    "system": [
        text("x-anthropic-billing-header: cc_version=2.1; cch=1a2b;"),
        text("Be an agent.", cache_control={"type": "ephemeral"}),
    ],
    "messages": [
        *after_a_call([text("Rain")]),
        {"role": "system", "content": [text("It is Monday.")], "output_config": {"effort": "medium"}},
    ],
    "tools": [ANTHROPIC_TOOL, {"name": "later", "input_schema": CITY, "defer_loading": True}],
    "tool_choice": {"type": "auto"},
    "metadata": {"user_id": "someone"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "brand_new": [{"type": "thing"}],
}


@pytest.fixture
def server(qwen):
    return agents.with_room(qwen)


@pytest.fixture(scope="module")
def sdk(qwen_server):
    with agents.anthropic_client(qwen_server.http.base_url) as client:
        yield client


def post(server, **fields):
    response = server.http.post(PATH, json=BASE | fields)
    assert response.status_code == 200, response.text
    return anthropic.types.Message.model_validate(response.json(), strict=True)


def error_of(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status
    assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)
    return response.json()["error"]["message"]


def streamed(sdk, **fields):
    with sdk.messages.stream(**BASE | fields) as stream:
        return stream.get_final_message()


def test_the_sdks_tool_runner_completes_a_loop(server, sdk):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Today's weather."""
        cities.append(city)
        return f"Rain in {city}"

    replies = [thought("Two cities.") + f"{call(city='Oslo')}\n{call(city='東京')}", "Take an umbrella."]
    scripts = iter([server.engine.say(reply) for reply in replies])
    server.engine.script = lambda request: next(scripts)
    runner = sdk.beta.messages.tool_runner(**BASE, tools=[weather], thinking=THINKING, stream=True)
    first, last = [stream.get_final_message() for stream in runner]
    assert [block.type for block in first.content] == ["thinking", "tool_use", "tool_use"]
    assert (first.stop_reason, last.stop_reason, cities) == ("tool_use", "end_turn", ["Oslo", "東京"])
    assert last.content[0].text == "Take an umbrella."
    assert replies[0] in prompt(server)
    assert "Rain in Oslo\n</tool_response>\n<tool_response>\nRain in 東京" in prompt(server)


@pytest.mark.parametrize(
    ("reply", "fields", "kinds", "stop_reason"),
    [
        ("", {}, [], "end_turn"),
        ("Hi 🦩 there", {}, ["text"], "end_turn"),
        ("One two three", {"max_tokens": 2}, ["text"], "max_tokens"),
        ("One two three", {"stop_sequences": ["x", "wo t"]}, ["text"], "stop_sequence"),
        (thought("Hm.") + "Wait.\n" + call(city='"é"'), {}, ["thinking", "text", "tool_use"], "tool_use"),
        (call(city="Oslo"), {"max_tokens": 16}, ["text"], "max_tokens"),
    ],
)
def test_a_stream_adds_up_to_the_whole_message(server, sdk, reply, fields, kinds, stop_reason):
    server.engine.say(reply)
    fields = {"tools": [ANTHROPIC_TOOL], "thinking": THINKING} | fields
    whole, summed = post(server, **fields), streamed(sdk, **fields)
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, stop_reason)
    assert whole.stop_sequence == ("wo t" if stop_reason == "stop_sequence" else None)
    varying = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert summed.model_dump(exclude=varying, warnings=False) == whole.model_dump(exclude=varying)
    names = " ".join(event["type"] for event in agents.events(server, PATH, BASE | fields))
    block = "content_block_start (content_block_delta )*content_block_stop "
    assert re.fullmatch(f"message_start ({block}){{{len(kinds)}}}message_delta message_stop", names)


def test_a_request_like_claude_codes(server):
    post(server, **AGENT)
    assert prompt(server).startswith("<|im_start|>system\nBe an agent.\n\n# Tools")
    ending = "Rain\n</tool_response><|im_end|>\n<|im_start|>system\nIt is Monday.<|im_end|>\n"
    assert prompt(server).endswith(f"{ending}<|im_start|>assistant\n")
    assert server.http.head("/").status_code == 200


def test_only_the_billing_line_of_a_system_prompt_is_dropped(server):
    post(server, system="x-anthropic-billing-header: a=1;\nBe kind.")
    assert prompt(server).startswith("<|im_start|>system\nBe kind.<|im_end|>")


def test_usage_sets_cached_tokens_apart_and_agrees_with_the_count(server, sdk):
    tokens = server.engine.say("Hi there")
    server.engine.cached_tokens = 16
    fields = {"system": "Be kind.", "tools": [ANTHROPIC_TOOL]}
    usage = streamed(sdk, **fields).usage
    count = sdk.messages.count_tokens(model="any", messages=HELLO, **fields).input_tokens
    assert count == len(server.engine.requests[0].prompt)
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - 16, 16)
    assert usage.output_tokens == len(tokens)


def test_thinking_is_off_unless_asked_for(server):
    post(server)
    assert prompt(server).endswith("<think>\n\n</think>\n\n")
    post(server, thinking={"type": "enabled", "budget_tokens": 1024})
    assert prompt(server).endswith("assistant\n")


def test_omitted_thinking_comes_back_through_the_signature(server, sdk):
    server.engine.say(thought("Ask about Ås.") + call(city="Ås"))
    reply = streamed(sdk, tools=[ANTHROPIC_TOOL], thinking=THINKING | {"display": "omitted"})
    assert reply.content[0].thinking == ""
    messages = after_a_call("Rain")
    from_elsewhere = [
        {"type": "thinking", "thinking": "", "signature": "Eq=="},
        {"type": "redacted_thinking"},
    ]
    messages[1] = {"role": "assistant", "content": [*from_elsewhere, reply.content[0].to_dict(), USE]}
    post(server, messages=messages)
    assert thought("Ask about Ås.") in prompt(server)


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "abc"), ({"type": "thinking_turns", "value": 2}, "bc"), (None, "c")]
)
def test_old_thinking_is_cleared_on_request(keep, kept):
    messages = []
    for letter in "abc":
        turn = after_a_call("Rain")
        turn[1]["content"].insert(0, {"type": "thinking", "thinking": letter})
        messages += turn
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    request = CountRequest.model_validate({"messages": messages, "context_management": {"edits": edits}})
    assert "".join(m.get("reasoning_content", "") for m in request.turn().conversation.messages) == kept


def test_a_last_assistant_message_is_continued(server):
    server.engine.say(" blue.")
    reply = post(server, messages=[*HELLO, {"role": "assistant", "content": "The sky is"}])
    assert prompt(server).endswith("The sky is")
    assert reply.content[0].text == " blue."


def test_a_failed_call_and_a_text_document_reach_the_model(server):
    document = {"type": "document", "title": "Log", "source": {"type": "text", "data": "No city."}}
    post(server, messages=after_a_call([document], is_error=True))
    assert "<tool_response>\nError: Log\nNo city.\n" in prompt(server)


def test_a_system_message_can_ask_to_be_cleared(server):
    messages = [*HELLO, {"role": "system", "content": "Once only.", "clear_at": "next_user_message"}]
    post(server, messages=messages)
    assert "Once only." in prompt(server)
    post(server, messages=[*messages, {"role": "assistant", "content": "Hi"}, *HELLO])
    assert "Once only." not in prompt(server)


def test_tools_come_and_go_as_the_conversation_says(server, caplog):
    def offered(messages, *more):
        post(server, messages=messages, tools=[*AGENT["tools"], *more])
        return re.findall(r'"function": {"name": "(\w+)"', prompt(server))

    def change(kind, tool):
        return [*HELLO, {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}]

    defined = {"type": "tool_definition", "definition": {"name": "new", "input_schema": CITY}}
    assert offered(HELLO) == ["weather"]
    assert offered(after_a_call([{"type": "tool_reference", "tool_name": "later"}])) == ["weather", "later"]
    assert offered(change("addition", {"type": "tool_reference", "name": "later"})) == ["weather", "later"]
    assert offered(change("addition", defined)) == ["weather", "new"]
    assert offered(change("removal", {"type": "tool_reference", "name": "weather"})) == []
    assert offered(HELLO, {"type": "tool_search_tool_regex_20251119", "name": "find"}) == ["weather", "later"]
    assert "tool_search_tool_regex_20251119" in caplog.text


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "tool", "name": "weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"parallel_tool_calls": False},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ),
        ({"temperature": 0.3, "top_k": 5, "top_p": 0.5}, {"temperature": 0.3, "top_k": 5, "top_p": 0.5}),
    ],
)
def test_the_engine_gets_the_same_request_as_from_a_chat(server, ours, chats):
    post(server, tools=[ANTHROPIC_TOOL], thinking=THINKING, **ours)
    server.chat(tools=[{"type": "function", "function": agents.OPENAI_TOOL}], **chats)
    assert server.engine.requests[0] == server.engine.requests[1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            r"messages\[0\].content\[0\].*only text.*image",
        ),
        ({"messages": after_a_call("Rain")[:2]}, "tool_result"),
        ({"messages": [{"role": "system", "content": ""}]}, "empty"),
        ({"max_tokens": None}, "max_tokens"),
        ({"mcp_servers": [{"type": "url"}]}, "does not implement mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [{"name": "weather"}]}, r"tools\[0\].input_schema"),
        ({"system": "word " * 9000}, r"^prompt is too long: 90\d\d tokens > 8191 maximum"),
    ],
)
def test_a_bad_request_is_named_in_anthropics_shape(server, fields, words):
    assert re.search(words, error_of(server.http.post(PATH, json=BASE | fields | {"stream": True})))


def test_errors_outside_the_handler_have_anthropics_shape_too(server):
    assert "JSON" in error_of(server.http.post(f"{PATH}/count_tokens", content=b"{"))
    assert "batches" in error_of(server.http.post(f"{PATH}/batches"), 404, "not_found_error")
    assert "Use POST" in error_of(server.http.get(PATH), 405)
    server.engine.queue_limit = 0
    response = server.http.post(PATH, json=BASE)
    assert error_of(response, 503, "overloaded_error") == "The queue is full."
    assert "Retry-After" in response.headers


def test_a_failure_in_mid_stream_is_an_error_event(server, sdk):
    server.engine.say("Hi", then=EngineUnavailableError("The device is lost."))
    with pytest.raises(anthropic.APIStatusError, match=r"The device is lost.*overloaded_error"):
        streamed(sdk)


def test_no_odd_value_is_a_server_error(server):
    rng = random.Random(0)
    statuses = {server.http.post(PATH, json=agents.odd_variant(rng, AGENT)).status_code for _ in range(80)}
    assert statuses == {200, 400}
