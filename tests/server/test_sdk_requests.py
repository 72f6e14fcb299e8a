"""Requests that the official SDKs call valid: hints, other servers' history, and ways to shorten it."""

import anthropic
import openai
import pytest

from tests.server import agents
from tests.server.agents import ANTHROPIC_TOOL, prompt
from tests.server.support import CONTEXT_TOKENS, HELLO, MODEL

AGAIN = {"role": "user", "content": "And now?"}
MESSAGE = {"model": "any", "max_tokens": 9}
CUSTOM = {"type": "custom", "custom": {"name": "shell", "description": "Runs a line."}}
CLEARED = "[This result was cleared"


@pytest.fixture(scope="module")
def claude(qwen_server):
    with agents.anthropic_client(qwen_server.http.base_url) as client:
        yield client


def test_models_are_valid_for_anthropics_sdk_too(qwen, claude):
    (card,) = qwen.http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()["data"]
    assert anthropic.types.ModelInfo.model_validate(card).max_input_tokens == CONTEXT_TOKENS
    assert [model.display_name for model in claude.models.list()] == [MODEL]


def test_max_tokens_0_reads_the_prompt_and_says_nothing(qwen, claude):
    fields = {"model": "any", "max_tokens": 0, "messages": HELLO}
    with claude.messages.stream(**fields) as stream:
        from_stream = stream.get_final_message()
    for message in (claude.messages.create(**fields), from_stream):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
        assert message.usage.input_tokens == len(qwen.engine.requests[-1].prompt)
    assert [request.max_tokens for request in qwen.engine.requests] == [1, 1]


def test_hints_leave_the_request_as_it_was(qwen, claude):
    hints = {"store": True, "verbosity": "low", "prediction": {"type": "content", "content": "Hi"}}
    qwen.chat()
    qwen.chat(**hints, service_tier="flex", stream=True, stream_options={"include_obfuscation": True})
    assert (
        qwen.sdk.responses.create(model="any", input="Hello", service_tier="flex").service_tier == "default"
    )
    assert qwen.engine.requests == qwen.engine.requests[:1] * 3
    assert claude.beta.messages.create(**MESSAGE, messages=HELLO, speed="fast").content[0].text == "Hi there"


def test_a_custom_tool_in_a_chat(qwen):
    agents.with_room(qwen).engine.say(
        '<tool_call>\n{"name": "shell", "arguments": {"input": "ls"}}\n</tool_call>'
    )
    choice = {"type": "custom", "custom": {"name": "shell"}}
    message = qwen.chat(tools=[CUSTOM], tool_choice=choice).choices[0].message
    (made,) = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "shell", "ls")
    result = {"role": "tool", "tool_call_id": made.id, "content": "a.txt"}
    qwen.chat([*HELLO, message.to_dict(), result], tools=[CUSTOM])
    assert '{"name": "shell", "arguments": {"input": "ls"}}' in prompt(qwen)
    with pytest.raises(openai.BadRequestError, match="/v1/responses"):
        qwen.chat(tools=[CUSTOM], stream=True)


def test_responses_items_of_other_servers(qwen, caplog):
    agents.with_room(qwen)
    search = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search"}}
    items = [{"type": "compaction", "encrypted_content": "gAAA"}, *HELLO, search, {"type": "novelty_call"}]
    qwen.sdk.responses.create(model="any", input=[*items, {"role": "assistant", "content": "Hi"}, AGAIN])
    assert "cannot read.]\n\nHello<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>" in prompt(qwen)
    assert "items of the type 'novelty_call' are left out" in caplog.text


def test_messages_blocks_of_other_servers(qwen, claude, caplog):
    agents.with_room(qwen)
    found = {
        "type": "search_result",
        "title": "Oslo",
        "source": "wiki",
        "content": [{"type": "text", "text": "Cold"}],
    }
    hosted = [
        {"type": "compaction", "content": "We spoke."},
        {"type": "compaction", "content": None},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "tool_use", "id": "t", "name": "weather", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "t", "content": [found, {"type": "novelty_block"}]}
    turns = zip(("user", "assistant", "user"), ([found], hosted, [result]), strict=True)
    claude.beta.messages.create(**MESSAGE, messages=[{"role": role, "content": said} for role, said in turns])
    assert prompt(qwen).count("Oslo\nwiki\nCold") == 2
    assert "assistant\nWe spoke.\n<tool_call>" in prompt(qwen)
    assert "items of the type 'novelty_block' are left out" in caplog.text


@pytest.mark.parametrize(
    ("edit", "cleared", "inputs"),
    [
        ({}, 0, 5),
        ({"trigger": {"type": "input_tokens", "value": 100}}, 2, 5),
        ({"trigger": {"type": "tool_uses", "value": 5}}, 0, 5),
        ({"trigger": {"type": "tool_uses", "value": 4}, "keep": {"type": "tool_uses", "value": 1}}, 4, 5),
        ({"trigger": {"type": "tool_uses", "value": 1}, "exclude_tools": ["weather"]}, 0, 5),
        ({"trigger": {"type": "tool_uses", "value": 1}, "clear_tool_inputs": True}, 2, 3),
        ({"trigger": {"type": "tool_uses", "value": 1}, "clear_tool_inputs": ["other"]}, 2, 5),
        (
            {
                "trigger": {"type": "tool_uses", "value": 1},
                "clear_at_least": {"type": "input_tokens", "value": 999},
            },
            0,
            5,
        ),
    ],
)
def test_clearing_old_tool_uses(qwen, claude, edit, cleared, inputs):
    messages = list(HELLO)
    for i in range(5):
        use = {"type": "tool_use", "id": f"t{i}", "name": "weather", "input": {"city": "Oslo"}}
        result = {"type": "tool_result", "tool_use_id": f"t{i}", "content": f"Result {i}"}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    fields = {"model": "any", "messages": messages, "tools": [ANTHROPIC_TOOL]}
    fields["context_management"] = {"edits": [{"type": "clear_tool_uses_20250919", **edit}]}
    agents.with_room(qwen)
    usage = claude.beta.messages.create(**fields, max_tokens=9).usage
    text = prompt(qwen)
    assert [f"Result {i}" in text for i in range(5)] == [i >= cleared for i in range(5)]
    assert (text.count(CLEARED), text.count("Oslo")) == (cleared, inputs)
    assert claude.beta.messages.count_tokens(**fields).input_tokens == usage.input_tokens


def test_truncation_drops_the_oldest_turns_only_when_asked_and_needed(qwen):
    def create(turns, **fields):
        items = [
            item
            for i in range(turns)
            for item in (
                {"role": "user", "content": f"Question {i}."},
                {"type": "function_call", "call_id": f"c{i}", "name": "f", "arguments": f'{{"call": {i}}}'},
                {"type": "function_call_output", "call_id": f"c{i}", "output": f"Result {i}."},
            )
        ]
        return qwen.sdk.responses.create(model="any", instructions="Be brief.", input=items, **fields)

    assert create(2, truncation="auto").truncation == "auto"
    assert "Question 0." in prompt(qwen)
    with pytest.raises(openai.BadRequestError, match="context"):
        create(20)
    assert CONTEXT_TOKENS / 2 < create(20, truncation="auto").usage.input_tokens <= CONTEXT_TOKENS * 3 / 4
    text = prompt(qwen)
    assert ("Be brief." in text, "Question 0." in text, "Question 19." in text) == (True, False, True)
    assert all((f"Result {i}." in text) == (f'"call": {i}}}' in text) for i in range(20))
    with pytest.raises(openai.BadRequestError, match="context"):
        qwen.sdk.responses.create(
            model="any",
            input=[*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "a " * 999}],
            truncation="auto",
        )
