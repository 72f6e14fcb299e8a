"""A request that depends on a hosted tool is refused, and one that only offers it beside others is served."""

import pytest

from tests.server import agents
from tests.server.agents import ANTHROPIC_TOOL, OPENAI_TOOL
from tests.server.support import HELLO

SEARCH = {"type": "web_search"}
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
# The body, a tool of the client's, a hosted tool, the choice that forces it, and the choice of no tool.
APIS = {
    "chat/completions": (
        {"messages": HELLO},
        {"type": "function", "function": OPENAI_TOOL},
        SEARCH,
        SEARCH,
        "none",
    ),
    "responses": ({"input": "Hello"}, OPENAI_TOOL, SEARCH, SEARCH, "none"),
    "messages": (
        {"messages": HELLO, "max_tokens": 9},
        ANTHROPIC_TOOL,
        ANTHROPIC_SEARCH,
        {"type": "tool", "name": "web_search"},
        {"type": "none"},
    ),
}


def post(endpoint, route, **fields):
    return agents.with_room(endpoint).http.post(f"/v1/{route}", json=APIS[route][0] | fields)


@pytest.mark.parametrize("route", APIS)
def test_a_hosted_tool_alone_or_forced_is_refused(qwen, route):
    _, own, hosted, forced, _ = APIS[route]
    for fields in (
        {"tools": [hosted]},
        {"tools": [hosted], "stream": True},
        {"tools": [hosted], "tool_choice": forced},
        {"tools": [own, hosted], "tool_choice": forced},
    ):
        response = post(qwen, route, **fields)
        message = response.json()["error"]["message"]
        assert (response.status_code, "web_search" in message, "hosted tools" in message) == (400, True, True)
    assert qwen.engine.requests == []


@pytest.mark.parametrize("route", APIS)
def test_a_hosted_tool_that_the_request_can_do_without_is_left_out(qwen, route):
    _, own, hosted, _, none = APIS[route]
    for fields in ({"tools": [own]}, {"tools": [own, hosted]}, {}, {"tools": [hosted], "tool_choice": none}):
        assert post(qwen, route, **fields).status_code == 200
    with_own, with_both, with_none, with_barred = (request.prompt for request in qwen.engine.requests)
    assert (with_both, with_barred) == (with_own, with_none)


def test_allowed_tools_may_list_a_hosted_one_but_not_only_that(qwen):
    own = {"type": "function", "name": "weather"}
    for allowed, status in (([own, SEARCH], 200), ([SEARCH], 400)):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
        assert post(qwen, "responses", tools=[OPENAI_TOOL, SEARCH], tool_choice=choice).status_code == status


@pytest.mark.parametrize(
    ("route", "kind"),
    [("messages", kind) for kind in ("bash_20250124", "text_editor_20250728", "memory_20250818")]
    + [("responses", kind) for kind in ("local_shell", "apply_patch")],
)
def test_a_built_in_tool_that_the_client_runs_is_refused_for_its_schema(qwen, route, kind):
    tool, own = {"type": kind, "name": "run"}, APIS[route][1]
    forced = {"type": "tool", "name": "run"} if route == "messages" else {"type": kind}
    for fields in ({"tools": [tool]}, {"tools": [own, tool], "tool_choice": forced}):
        response = post(qwen, route, **fields)
        message = response.json()["error"]["message"]
        assert (response.status_code, kind in message, "hosted" in message) == (400, True, False)
        assert "lacks that tool's schema. Send it as an ordinary tool" in message


def test_a_deferred_tool_is_no_other_tool_until_it_is_offered(qwen):
    tools = [ANTHROPIC_SEARCH, ANTHROPIC_TOOL | {"defer_loading": True}]
    refusal = post(qwen, "messages", tools=tools)
    assert (refusal.status_code, "web_search" in refusal.text) == (400, True)
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert post(qwen, "messages", tools=[*tools, search]).status_code == 200
