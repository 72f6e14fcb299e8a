"""Applies the edits of `context_management`, with which a client has a long conversation shortened."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mlxserve.server.parsing.body import RequestFields, by_type
from mlxserve.server.parsing.options import MAX_TOOLS, Integer
from mlxserve.text.prompt.template import Message

_CLEARED_RESULT = "[This result was cleared to save room.]"
_Names = Annotated[list[str], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _KeptThinking(RequestFields):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: Integer = Field(default=1, ge=1)


class ClearThinking(RequestFields):
    keep: Annotated[_KeptThinking, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)] = (
        _KeptThinking()
    )


class _Amount(RequestFields):
    value: Integer = Field(ge=0)


class _Trigger(_Amount):
    type: Literal["input_tokens", "tool_uses"]


class ClearToolUses(RequestFields):
    trigger: _Trigger = _Trigger(type="input_tokens", value=100_000)
    keep: _Amount = _Amount(value=3)
    """In tool uses."""
    clear_at_least: _Amount = _Amount(value=0)
    """In tokens."""
    exclude_tools: _Names = Field([])
    clear_tool_inputs: bool | _Names = False

    def applied(
        self, messages: Sequence[Message], count_tokens: Callable[[Sequence[Message]], int]
    ) -> Sequence[Message]:
        """Return the messages without the results of their older calls, if the trigger has been passed."""
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        older = calls[: max(len(calls) - self.keep.value, 0)]
        # By identity, since some clients use the same ids in every turn.
        old = {id(call) for call in older if call["function"]["name"] not in self.exclude_tools}
        if not old:
            return messages
        tokens = count_tokens(messages)
        if (len(calls) if self.trigger.type == "tool_uses" else tokens) <= self.trigger.value:
            return messages
        cleared = [*self._cleared(messages, old)]
        least_tokens = self.clear_at_least.value
        return messages if least_tokens and tokens - count_tokens(cleared) < least_tokens else cleared

    def _cleared(self, messages: Sequence[Message], old: set[int]) -> Iterator[Message]:
        is_old: dict[str, bool] = {}
        for message in messages:
            if calls := message.get("tool_calls"):
                is_old |= {call["id"]: id(call) in old for call in calls}
                yield {
                    **message,
                    "tool_calls": [self._without_input(c) if id(c) in old else c for c in calls],
                }
            elif message["role"] == "tool" and is_old.get(message["tool_call_id"]):
                yield {**message, "content": _CLEARED_RESULT}
            else:
                yield message

    def _without_input(self, call: Message) -> Message:
        name, wanted = call["function"]["name"], self.clear_tool_inputs
        is_cleared = name in wanted if isinstance(wanted, list) else wanted
        return {**call, "function": {"name": name, "arguments": {}}} if is_cleared else call


_Edit = Annotated[
    ClearThinking | ClearToolUses,
    by_type({"clear_thinking_20251015": ClearThinking, "clear_tool_uses_20250919": ClearToolUses}),
]


class ContextManagement(RequestFields):
    edits: list[_Edit] = Field(default=[], max_length=16)
