"""What Responses and Messages share: both list a conversation in smaller pieces than templates do."""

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
class _Draft:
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
        self._drafts: list[_Draft] = []

    def say(self, role: Literal["system", "user", "assistant"], text: str) -> None:
        if text:
            self._draft(role).texts.append(text)
        elif role == "user":
            self._draft(role)

    def think(self, text: str) -> None:
        if text:
            self._draft("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Mapping[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._draft("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, text: str) -> None:
        self._drafts.append(_Draft("tool", [text], call_id=call_id))

    def forget_thinking(self, kept_turns: int) -> None:
        """Of all but the last turns. A turn lasts from a user's message through its tool calls."""
        turns = 1
        for draft in reversed(self._drafts):
            turns += draft.role == "user"
            if turns > kept_turns:
                draft.thoughts.clear()

    def messages(self) -> list[Message]:
        return [draft.message() for draft in self._drafts]

    def _draft(self, role: str) -> _Draft:
        if not self._drafts or self._drafts[-1].role != role:
            self._drafts.append(_Draft(role))
        return self._drafts[-1]


def seal(thinking: str) -> str:
    """For the opaque field in which clients hand thinking back. It is only encoded, and hides nothing."""
    return _SEAL + base64.b64encode(thinking.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed, which no model here could read."""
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
    """Agents send the same tools and items with every request."""
    logger.warning(
        "%s of the type %r are left out of prompts, because this server does not have them.", what, kind
    )
