"""Finds out what a chat template does with each kind of message, by trying it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from mlxserve.core.errors import UserError
from mlxserve.text.prompt.template_polyfills import Message, with_parts, with_thinking_part
from mlxserve.text.thinking_tags import MISTRAL
from mlxserve.text.tools import Tool

_TOOLS = (Tool("probe", "TOOL-TEXT", {"type": "object", "properties": {"key": {"type": "string"}}}),)


@dataclass(frozen=True)
class TemplateCaps:
    """What a template can show. template_polyfills.py makes up for whatever it cannot."""

    roles_in_parts: frozenset[str]
    """The roles whose content it reads only as a list of parts, as templates of vision models may."""
    shows_developer: bool
    shows_system: bool
    shows_lone_system: bool
    """Gemma 3's template shows it only within a user's message."""
    shows_system_after_tools: bool
    """Mistral Nemo's template drops it unless the last message is a user's."""
    keeps_late_systems: bool
    shows_tools: bool
    shows_calls: bool
    shows_parallel_calls: bool
    shows_text_with_calls: bool
    """Gemma 4's template moves it behind the results, and then ends the turn that the model is to go on."""
    opens_calls_with_a_tag: bool
    shows_results: bool
    shows_lone_results: bool
    """Gemma 4's template drops a result that follows no call."""
    writes_json_arguments: bool
    takes_thinking_parts: bool
    """Mistral's templates read earlier thinking from a part of the content, and not from a field."""


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calls(count: int) -> list[Message]:
    ids = [f"abcdefgh{i}" for i in range(count)]
    calls = [
        {"id": id_, "type": "function", "function": {"name": "probe", "arguments": {"key": f"VALUE-{i}"}}}
        for i, id_ in enumerate(ids)
    ]
    results = [{**_said("tool", f"RESULT-{i}"), "tool_call_id": id_} for i, id_ in enumerate(ids)]
    return [{**_said("assistant", ""), "tool_calls": calls}, *results]


def probe_caps(
    render: Callable[[Sequence[Message], Sequence[Tool]], str], openers: Sequence[str]
) -> TemplateCaps:
    in_parts: set[str] = set()

    def shows(messages: Sequence[Message], *texts: str, tools: Sequence[Tool] = _TOOLS) -> bool:
        """Return whether each text is in the prompt once, and in this order."""
        try:
            prompt = render([with_parts(message, in_parts) for message in messages], tools)
        except UserError:
            return False
        in_order = all(a < b for a, b in pairwise(map(prompt.find, texts)))
        return in_order and all(prompt.count(text) == 1 for text in texts)

    def shows_in_place(*messages: Message) -> bool:
        texts = [message["content"] for message in messages]
        return shows(messages, *texts) and shows(messages, *texts, tools=())

    first, late, last = (_said("system", f"SYSTEM-{i}") for i in range(3))
    ask, again, answer = _said("user", "USER-0"), _said("user", "USER-1"), _said("assistant", "ANSWER")
    loop = [ask, *_calls(1)]
    for role, messages, text, tools in (
        ("user", [ask], "USER-0", ()),
        ("assistant", [ask, answer, again], "ANSWER", ()),
        ("system", [first, ask], "SYSTEM-0", ()),
        ("tool", loop, "RESULT-0", _TOOLS),
    ):
        if not shows(messages, text, tools=tools):
            in_parts.add(role)
            if not shows(messages, text, tools=tools):
                in_parts.remove(role)
    explained = [ask, {**loop[1], "content": "ANSWER"}, loop[2]]
    shows_calls, shows_lone_results = shows(loop, "VALUE-0"), shows([ask, answer, loop[2]], "RESULT-0")
    # DeepSeek's templates refuse arguments that are not a string, but show the results of calls in the text.
    shows_results = shows(loop, "RESULT-0") or (shows_lone_results and not shows_calls)
    thought = with_thinking_part({**answer, "reasoning_content": "THOUGHT"})
    return TemplateCaps(
        roles_in_parts=frozenset(in_parts),
        shows_developer=shows([_said("developer", "SYSTEM-0"), ask], "SYSTEM-0", tools=()),
        shows_system=shows([first, ask], "SYSTEM-0", tools=()),
        shows_lone_system=shows([first], "SYSTEM-0", tools=()),
        shows_system_after_tools=not shows_calls or shows([first, *loop], "SYSTEM-0"),
        keeps_late_systems=shows_in_place(first, late, ask, answer, last, again)
        and shows_in_place(ask, late, answer, again, last),
        shows_tools=shows([ask], "TOOL-TEXT"),
        shows_calls=shows_calls,
        shows_parallel_calls=shows([ask, *_calls(2)], "VALUE-0", "VALUE-1"),
        shows_text_with_calls=shows(explained, "ANSWER", *["RESULT-0"] * shows_results),
        opens_calls_with_a_tag=any(shows(loop, "USER-0", tag, "VALUE-0", tools=()) for tag in openers),
        shows_results=shows_results,
        shows_lone_results=shows_lone_results,
        writes_json_arguments=shows(loop, '{"key": "VALUE-0"}'),
        takes_thinking_parts=shows([ask, thought, again], f"{MISTRAL.open}THOUGHT{MISTRAL.close}", tools=()),
    )
