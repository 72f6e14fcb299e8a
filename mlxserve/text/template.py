"""Renders a conversation with a model's Jinja chat template."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateSyntaxError

from mlxserve.core.errors import UserError
from mlxserve.text.tools import Tool

Message = Mapping[str, Any]
"""`role` and a string `content`. An assistant's may have `reasoning_content` and `tool_calls`, each
`{"id", "type": "function", "function": {"name", "arguments": a mapping}}`. A tool's has `tool_call_id`."""

_RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "self",
        "tools",
    }
)
_STRICT_CALL_ID_CHARS = 9
_QUOTED_ERROR_CHARS = 300


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Tool] = ()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # Imported late because it takes a second. Without torch it would advise the user to install it.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers.utils.chat_template_utils import render_jinja_template

        self.source = source
        self._special_tokens = special_tokens
        self._render_jinja = render_jinja_template
        try:
            render_jinja_template(conversations=[], chat_template=source)
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has a syntax error on line {error.lineno}: {error.message} "
                "Pass a corrected one with --chat-template FILE."
            ) from None

    def render(self, conversation: Conversation) -> str:
        if reserved := sorted(_RESERVED_VARIABLES & conversation.variables.keys()):
            raise UserError(f"chat_template_kwargs cannot set {', '.join(reserved)}. Leave that out.")
        messages = conversation.messages
        if "developer" not in self.source:
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return self._render(messages, conversation)
        except UserError:
            return self._render([_for_strict_template(m, i) for i, m in enumerate(messages)], conversation)

    def _render(self, messages: Sequence[Message], conversation: Conversation) -> str:
        try:
            rendered: Any = self._render_jinja(
                conversations=[[dict(message) for message in messages]],
                chat_template=self.source,
                tools=[tool.for_template() for tool in conversation.tools] or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **{**self._special_tokens, **conversation.variables},
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error)[:_QUOTED_ERROR_CHARS]
            raise UserError(f"The model's chat template refuses these messages: {reason}") from None
        texts, _ = rendered
        return str(texts[0])


def _for_strict_template(message: Message, position: int) -> Message:
    """Some templates allow a system message only at the top, and Mistral's only one form of call id."""
    changed = dict(message)
    if position > 0 and message["role"] in ("system", "developer"):
        # Moving it to the top instead would change the prefix, and so lose the cache.
        changed["role"] = "user"
    if "tool_call_id" in message:
        changed["tool_call_id"] = _strict_call_id(message["tool_call_id"])
    if "tool_calls" in message:
        changed["tool_calls"] = [
            {**call, "id": _strict_call_id(call["id"])} for call in message["tool_calls"]
        ]
    return changed


def _strict_call_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:_STRICT_CALL_ID_CHARS]
