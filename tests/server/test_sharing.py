"""What the engine is told about which prompts may share its cache, and up to where."""

import json

import pytest

from mlxserve.server.openai.chat import ParsedChat
from tests.server.agents import OPENAI_TOOL
from tests.server.support import HELLO
from tests.text.families import codec_of

SYSTEM = {"role": "system", "content": "Réponds en français, 好的. " * 9}
TASK = {"role": "user", "content": "What is the weather like in the north?"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": HELLO}),
        ("completions", {"prompt": "Hello"}),
        ("responses", {"input": "Hello"}),
        ("messages", {"messages": HELLO, "max_tokens": 9}),
        ("embeddings", {"input": "Hello"}),
    ],
)
def test_the_salt_reaches_the_engine(api, path, body):
    assert api.http.post(f"/v1/{path}", json=body | {"cache_salt": "mine"}).status_code == 200
    assert [request.cache_salt for request in api.engine.requests] == ["mine"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3-thinking-2507", "qwen3.6", "gpt-oss", "llama", "smollm"])
@pytest.mark.parametrize("effort", [None, "none"])
def test_message_ends_lie_just_inside_what_later_prompts_share(family, effort):
    def request(*messages):
        tools = [{"type": "function", "function": OPENAI_TOOL}]
        body = {"messages": [SYSTEM, *messages], "tools": tools, "reasoning_effort": effort}
        return ParsedChat(json.dumps(body).encode(), codec_of(family), 8192).job.requests[0]

    first = request(TASK)
    other_task = request(*HELLO)
    next_turn = request(TASK, {"role": "assistant", "content": "Rain."}, *HELLO)
    system_end, last_end = first.message_ends
    assert first.prompt[:system_end] == other_task.prompt[:system_end]
    assert first.prompt[: system_end + 3] != other_task.prompt[: system_end + 3]
    assert first.prompt[:last_end] == next_turn.prompt[:last_end]
    assert TASK["content"] in codec_of(family).decode(first.prompt[system_end:last_end])
