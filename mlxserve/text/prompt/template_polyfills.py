"""Rearranges messages for templates that would refuse, drop or move them.

Each change depends only on a message and its neighbours, so a longer conversation keeps the same prefix.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from mlxserve.text.calls.format import CallFormat, as_json
from mlxserve.text.tools import Tool

Message = Mapping[str, Any]
"""`role` and a string `content`. An assistant's may have `reasoning_content` and `tool_calls`, each
`{"id", "type": "function", "function": {"name", "arguments": a mapping}}`. A tool's has `tool_call_id`."""

SYSTEM_ROLES = ("system", "developer")
RESULT_TAGS = ("<tool_response>", "</tool_response>")
NO_RESULT: Message = {"role": "tool", "content": "The call was not carried out."}
STRICT_ID_CHARS = 9
_STRICT_ID_END = re.compile(rf"[A-Za-z0-9]{{{STRICT_ID_CHARS}}}\Z")


def _joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


def appended(message: Message, text: str, between: str = "\n\n") -> Message:
    return {**message, "content": _joined(message["content"], text, between=between)}


def prepended(message: Message, text: str) -> Message:
    return {**message, "content": _joined(text, message["content"])}


def joined_answers(answers: Sequence[Message]) -> Message:
    """Return one message with the text and the reasoning of neighbouring messages of the assistant's."""
    reasoning = _joined(*(answer.get("reasoning_content", "") for answer in answers))
    message = {**answers[0], "content": _joined(*(answer["content"] for answer in answers))}
    return message | {"reasoning_content": reasoning} if reasoning else message


def without_late_systems(messages: Sequence[Message]) -> list[Message]:
    """Join each system message after the first to a neighbour.

    At the top it would change the prefix, and as a user's message of its own it would make many templates
    drop the reasoning before it.
    """
    result: list[Message] = []
    waiting = ""
    for message in messages:
        if result and message["role"] in SYSTEM_ROLES:
            if result[-1]["role"] == "assistant":
                waiting = _joined(waiting, message["content"])
            else:
                result[-1] = appended(result[-1], message["content"])
            continue
        if waiting and message["role"] == "assistant":
            result.append({"role": "user", "content": waiting})
        elif waiting:
            message = prepended(message, waiting)
        result.append(message)
        waiting = ""
    return [*result, {"role": "user", "content": waiting}] if waiting else result


def without_system(messages: Sequence[Message], in_last_user: bool) -> list[Message]:
    """Move the system prompt into the user's first message, or into the last."""
    first, *rest = messages
    if first["role"] not in SYSTEM_ROLES:
        return list(messages)
    if not (users := [i for i, message in enumerate(rest) if message["role"] == "user"]):
        return [{**first, "role": "user"}, *rest]
    place = users[-1 if in_last_user else 0]
    rest[place] = prepended(rest[place], first["content"])
    return rest


def with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    if messages[0]["role"] in SYSTEM_ROLES:
        return [appended(messages[0], text), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_request_extended(messages: Sequence[Message], text: str, reminder: str) -> list[Message]:
    """Add text to the user's last message, and a reminder after each row of results that follows it.

    All before that message is the same with and without, and each step of a tool loop extends the last.
    """
    users = [position for position, message in enumerate(messages) if message["role"] == "user"]
    if users:
        start = users[-1] + 1
        result = [*messages[: start - 1], appended(messages[start - 1], text)]
    else:
        start, result, messages = 0, [], with_instructions(messages, text)
    for is_result, row in groupby(messages[start:], key=lambda message: message["role"] == "tool"):
        result += row
        if is_result:
            result.append({"role": "system", "content": reminder})
    return result


def how_to_call(call_format: CallFormat) -> str:
    example = call_format.write([("tool_name", '{"argument_name": "value"}')])
    return f"When a tool would help, call it by replying in this form:\n{example}"


def tool_list(tools: Iterable[Tool]) -> str:
    return "\n".join(["You have these tools:", *(as_json(tool.for_template()["function"]) for tool in tools)])


def with_calls_as_text(message: Message, call_format: CallFormat, text: str | None = None) -> Message:
    """Write a message's calls into its content. `text` is the whole answer, if it is known."""
    if not (calls := message.get("tool_calls")):
        return message
    if text is None:
        spelled = [(call["function"]["name"], as_json(call["function"]["arguments"])) for call in calls]
        gap = "\n" if call_format.gap is None else call_format.gap
        text = _joined(message["content"], call_format.write(spelled), between=gap)
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def with_text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Give text that comes with calls a message of its own. Llama's template would show only the calls."""
    result: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            result.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        result.append(message)
    return result


def without_defaults(tool: Tool) -> Tool:
    """Remove the defaults of a tool's arguments. gpt-oss's template takes an enum's to be a string."""
    if not isinstance(properties := tool.parameters.get("properties"), Mapping):
        return tool
    properties = {
        name: {k: v for k, v in schema.items() if k != "default"} if isinstance(schema, Mapping) else schema
        for name, schema in properties.items()
    }
    return replace(tool, parameters={**tool.parameters, "properties": properties})


def result_as_text(message: Message) -> Message:
    opening, closing = RESULT_TAGS
    return {"role": "user", "content": f"{opening}\n{message['content']}\n{closing}"}


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Turn each row of tool results into one message of the user's."""
    result: list[Message] = []
    for position, message in enumerate(messages):
        if message["role"] != "tool":
            result.append(message)
            continue
        text = result_as_text(message)["content"]
        if position and messages[position - 1]["role"] == "tool":
            result[-1] = appended(result[-1], text, "\n")
        else:
            result.append({"role": "user", "content": text})
    return result


def with_paired_results(messages: Sequence[Message]) -> list[Message]:
    """Turn a result without a call into text, and give a result to calls that have none.

    Clients trim old calls away from their results, and users interrupt calls before they have one.
    """
    result: list[Message] = []
    after_calls = False
    for message in messages:
        if message["role"] == "tool" and not after_calls:
            message = result_as_text(message)
        elif message["role"] != "tool":
            unanswered = result[-1].get("tool_calls", ()) if result else ()
            result += [{**NO_RESULT, "tool_call_id": call["id"]} for call in unanswered]
            after_calls = "tool_calls" in message
        result.append(message)
    return result


def with_user_first(messages: Sequence[Message]) -> list[Message]:
    """Put an empty message of the user's before an assistant's greeting, or after a lone system prompt."""
    start = len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)))
    if start < len(messages) and messages[start]["role"] == "user":
        return list(messages)
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """Turn parallel calls into a row of calls, each followed by its result."""
    result: list[Message] = []
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", messages[position:]))
        position += len(results)
        for call in calls:
            result.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if own := next((r for r in results if r.get("tool_call_id", "") == call["id"]), None):
                results.remove(own)
                result.append(own)
        result += results
    return result


def with_thinking_part(message: Message) -> Message:
    """Put reasoning where Mistral's templates read it. The content becomes a list, so this comes last."""
    if message["role"] != "assistant" or not (reasoning := message.get("reasoning_content")):
        return message
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    return {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": parts}


def with_parts(message: Message, roles: Collection[str]) -> Message:
    """Make a list of parts of the content, for the roles of which a template reads nothing else."""
    if message["role"] not in roles or not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def without_empty_answers(messages: Sequence[Message]) -> list[Message]:
    """Leave out the replies that were cut off before their first word, which Mistral's templates refuse."""
    kept = [m for m in messages if m["role"] != "assistant" or m["content"] or m.get("tool_calls")]
    return kept or list(messages)


def with_short_ids(message: Message) -> Message:
    """Shorten the ids of calls to nine letters and digits, which is all that Mistral's templates take."""

    def short(call_id: str) -> str:
        end = _STRICT_ID_END.search(call_id[-STRICT_ID_CHARS:])
        return end[0] if end else hashlib.sha256(call_id.encode()).hexdigest()[:STRICT_ID_CHARS]

    changed = dict(message)
    if message["role"] == "tool":
        changed["tool_call_id"] = short(message.get("tool_call_id", ""))
    if "tool_calls" in message:
        changed["tool_calls"] = [{**call, "id": short(call["id"])} for call in message["tool_calls"]]
    return changed


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Join neighbouring messages, for templates that want the user and the assistant to take turns."""
    result: list[Message] = []
    for message in messages:
        before = result[-1] if result else {"role": ""}
        if message["role"] == "user" and before["role"] in ("user", "tool"):
            result[-1] = appended(before, message["content"])
        elif message["role"] == before["role"] == "assistant" and not before.get("tool_calls"):
            result[-1] = prepended(message, before["content"])
        else:
            result.append(message)
    return result
