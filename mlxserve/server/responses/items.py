"""Parses the items of a request's input, and adds each to a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from mlxserve.server.openai.messages import parse_arguments
from mlxserve.server.parsing.body import RequestFields, by_type
from mlxserve.server.parsing.content import (
    IMAGE_PARTS,
    ContentPart,
    ImagePart,
    OtherPart,
    TextPart,
    as_parts,
    as_result_parts,
    joined_text,
    refuse_new_media,
    with_known_role,
)
from mlxserve.server.parsing.history import SEALED_SUMMARY, History, leave_out_item, unseal
from mlxserve.server.parsing.tools import CUSTOM_ARGUMENT
from mlxserve.server.responses.tools import AnyTool, flat_name

# How OpenAI's ciphertexts begin, which are Fernet tokens.
_CIPHERTEXT_START = "gAAAAA"
_SEALED_MESSAGE = "[Another server encrypted this text, which this model cannot read.]"


class _InputText(TextPart):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Encrypted(ContentPart):
    """What one of Codex's agents tells another. It is plain text unless OpenAI's own server wrote it."""

    encrypted_content: str = ""

    def as_text(self) -> str:
        return (
            _SEALED_MESSAGE
            if self.encrypted_content.startswith(_CIPHERTEXT_START)
            else self.encrypted_content
        )


_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_PARTS: dict[str, type[RequestFields]] = {
    **dict.fromkeys(_TEXT_TYPES, _InputText),
    "encrypted_content": _Encrypted,
    **IMAGE_PARTS,
}
_Parts = Annotated[list[Annotated[ContentPart, by_type(_PARTS, otherwise=OtherPart)]], Field(fail_fast=True)]
_Content = Annotated[_Parts, BeforeValidator(as_parts)]


class _MessageInput(RequestFields):
    role: str
    content: _Content = Field([])


class _AgentMessage(RequestFields):
    """A task that Codex gives to one of its agents, or that agent's report."""

    content: _Content = Field([])


class _ReasoningInput(RequestFields):
    content: _Content = Field([])
    summary: _Content = Field([])
    encrypted_content: str = ""


class _CallInput(RequestFields):
    call_id: str = ""
    name: str
    namespace: str | None = None


class _FunctionCallInput(_CallInput):
    arguments: Annotated[dict[str, Any], BeforeValidator(parse_arguments)] = Field({})


class _CustomCallInput(_CallInput):
    input: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        return {CUSTOM_ARGUMENT: self.input}


class _CallOutput(RequestFields):
    call_id: str = ""
    output: Annotated[_Parts, BeforeValidator(as_result_parts)] = Field([])


class AdditionalTools(RequestFields):
    tools: list[AnyTool] = Field(fail_fast=True)


class Reference(RequestFields):
    id: str


class _CompactionInput(RequestFields):
    """Another server's summary of earlier turns, which only that server can read."""


class _Unknown(RequestFields):
    """An item of a tool that OpenAI runs, or of a kind that is newer than this server."""

    type: str
    content: Any = None
    text: Any = None

    def own_text(self) -> str:
        values = self.content if isinstance(self.content, list) else [self.content, self.text]
        texts = (value.get("text") if isinstance(value, dict) else value for value in values)
        return "\n".join(text for text in texts if isinstance(text, str))


_ITEMS: dict[str, type[RequestFields]] = {
    "message": _MessageInput,
    "agent_message": _AgentMessage,
    "reasoning": _ReasoningInput,
    "function_call": _FunctionCallInput,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCallInput,
    "custom_tool_call_output": _CallOutput,
    "additional_tools": AdditionalTools,
    "item_reference": Reference,
    "compaction": _CompactionInput,
    "compaction_summary": _CompactionInput,
    "context_compaction": _CompactionInput,
}


def _with_reference_type(item: Any) -> Any:
    """Give an item that is only an id its type, which OpenAI's SDKs let a reference leave out."""
    if isinstance(item, dict) and [name for name, value in item.items() if value is not None] == ["id"]:
        return item | {"type": "item_reference"}
    return item


InputItem = Annotated[
    RequestFields,
    by_type(_ITEMS, default="message", otherwise=_Unknown),
    BeforeValidator(_with_reference_type),
]


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def begins_with_system(items: Sequence[InputItem]) -> bool:
    first = next((item for item in items if not isinstance(item, AdditionalTools)), None)
    return isinstance(first, _MessageInput) and first.role in ("system", "developer")


def refuse_media_just_sent(items: Sequence[InputItem]) -> None:
    """Refuse media in the newest of a request's own items, if that is a message of the user's."""
    messages = [
        (item.role, item.content)
        if isinstance(item, _MessageInput)
        else ("system" if isinstance(item, AdditionalTools) else "", [])
        for item in items
    ]
    refuse_new_media(messages, "input")


def add_item(history: History, item: InputItem) -> None:
    match item:
        case _MessageInput():
            history.say(*with_known_role(item.role, joined_text(item.content)))
        case _AgentMessage():
            history.say("user", joined_text(item.content))
        case _ReasoningInput():
            content, summary = (
                joined_text(part for part in parts if not isinstance(part, ImagePart))
                for parts in (item.content, item.summary)
            )
            history.think(content or unseal(item.encrypted_content) or summary)
        case _FunctionCallInput() | _CustomCallInput():
            history.call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case _CallOutput():
            history.result(item.call_id, joined_text(item.output, is_result=True))
        case _CompactionInput():
            history.say("user", SEALED_SUMMARY)
        case _Unknown() if text := item.own_text():
            history.say(*with_known_role(item.type, text))
        case _Unknown():
            leave_out_item(item.type)
