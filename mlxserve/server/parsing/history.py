"""Builds a template's messages from the smaller pieces that Responses and Messages send."""

import base64
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mlxserve.text.prompt.template import Message

logger = logging.getLogger(__name__)

SEALED_SUMMARY = "[Earlier turns were summarised by another server, in a form that this model cannot read.]"
_SEAL = "mlxserve:"
_QUOTED_TYPE_CHARS = 60


@dataclass
class _OpenMessage:
    """A message to which more pieces may still be added."""

    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Message:
        optional = {"reasoning_content": "\n\n".join(self.thoughts), "tool_calls": self.calls}
        message = {"role": self.role, "content": "\n\n".join(self.texts)}
        # Templates ask whether a key is present.
        present = {key: value for key, value in optional.items() if value}
        return message | present | ({} if self.call_id is None else {"tool_call_id": self.call_id})


class History:
    """Joins neighbouring pieces of one role into a message. Nothing is moved, so prefixes stay cached."""

    def __init__(self) -> None:
        self._open_messages: list[_OpenMessage] = []

    def say(self, role: Literal["system", "user", "assistant"], text: str) -> None:
        if text:
            self._open(role).texts.append(text)
        elif role == "user":
            self._open(role)

    def think(self, text: str) -> None:
        if text:
            self._open("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Mapping[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._open("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, text: str) -> None:
        self._open_messages.append(_OpenMessage("tool", [text], call_id=call_id))

    def forget_thinking(self, kept_turns: int) -> None:
        """Drop the thinking of all but the last turns. A turn is a user's message with its tool calls."""
        turns = 1
        for each in reversed(self._open_messages):
            turns += each.role == "user"
            if turns > kept_turns:
                each.thoughts.clear()

    def messages(self) -> list[Message]:
        return [each.message() for each in self._open_messages]

    def _open(self, role: str) -> _OpenMessage:
        if not self._open_messages or self._open_messages[-1].role != role:
            self._open_messages.append(_OpenMessage(role))
        return self._open_messages[-1]


def seal(thinking: str) -> str:
    """Return thinking for the opaque field in which clients send it back. It is encoded, not encrypted."""
    return _SEAL + base64.b64encode(thinking.encode()).decode()


def unseal(sealed: str) -> str:
    """Undo `seal`. What another server sealed gives the empty string, since no model here could read it."""
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL)).decode() if sealed.startswith(_SEAL) else ""
    except ValueError:
        return ""


def leave_out_tool(kind: str) -> None:
    _warn_once("Tools", kind[:_QUOTED_TYPE_CHARS])


def leave_out_item(kind: str) -> None:
    """Log a piece of history that is skipped. A refusal would end the conversation, which keeps the piece."""
    _warn_once("A conversation's items", kind[:_QUOTED_TYPE_CHARS])


@functools.lru_cache(maxsize=64)
def _warn_once(what: str, kind: str) -> None:
    """Log each kind only once, since agents send the same tools and items with every request."""
    logger.warning(
        "%s of the type %r are left out of prompts, because this server does not have them.", what, kind
    )
