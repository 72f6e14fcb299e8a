"""The items of a request's input, and their place in a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from mlxserve.server.openai.messages import parse_arguments
from mlxserve.server.parsing.body import Fields, by_type
from mlxserve.server.parsing.content import (
    OtherPart,
    Part,
    TextPart,
    as_parts,
    as_result_parts,
    joined_text,
    refuse_new_media,
    spoken,
)
from mlxserve.server.parsing.history import SEALED_SUMMARY, History, leave_out_item, unseal
from mlxserve.server.parsing.tools import CUSTOM_ARGUMENT
from mlxserve.server.responses.tools import AnyTool, flat_name

# How OpenAI's ciphertexts begin, which are Fernet tokens.
_CIPHERTEXT_START = "gAAAAA"
_SEALED_MESSAGE = "[Another server encrypted this text, which this model cannot read.]"


class _Text(TextPart):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Encrypted(Part):
    """What one of Codex's agents tells another. It is plain text unless OpenAI's own server wrote it."""

    encrypted_content: str = ""

    def as_text(self) -> str:
        return (
            _SEALED_MESSAGE
            if self.encrypted_content.startswith(_CIPHERTEXT_START)
            else self.encrypted_content
        )


_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_PARTS: dict[str, type[Fields]] = {**dict.fromkeys(_TEXT_TYPES, _Text), "encrypted_content": _Encrypted}
_Parts = Annotated[list[Annotated[Part, by_type(_PARTS, otherwise=OtherPart)]], Field(fail_fast=True)]
_Content = Annotated[_Parts, BeforeValidator(as_parts)]


class _Message(Fields):
    role: str
    content: _Content = Field([])


class _AgentMessage(Fields):
    """A task that Codex gives to one of its agents, or that agent's report."""

    content: _Content = Field([])


class _Reasoning(Fields):
    content: _Content = Field([])
    summary: _Content = Field([])
    encrypted_content: str = ""


class _Call(Fields):
    call_id: str = ""
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: Annotated[dict[str, Any], BeforeValidator(parse_arguments)] = Field({})


class _CustomCall(_Call):
    input: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        return {CUSTOM_ARGUMENT: self.input}


class _CallOutput(Fields):
    call_id: str = ""
    output: Annotated[_Parts, BeforeValidator(as_result_parts)] = Field([])


class AdditionalTools(Fields):
    tools: list[AnyTool] = Field(fail_fast=True)


class Reference(Fields):
    id: str


class _Compaction(Fields):
    """Another server's summary of earlier turns, which only that server can read."""


class _Unknown(Fields):
    """An item of a tool that OpenAI runs, or of a kind that is newer than this server."""

    type: str
    content: Any = None
    text: Any = None

    def own_text(self) -> str:
        values = self.content if isinstance(self.content, list) else [self.content, self.text]
        texts = (value.get("text") if isinstance(value, dict) else value for value in values)
        return "\n".join(text for text in texts if isinstance(text, str))


_ITEMS: dict[str, type[Fields]] = {
    "message": _Message,
    "agent_message": _AgentMessage,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "additional_tools": AdditionalTools,
    "item_reference": Reference,
    "compaction": _Compaction,
    "compaction_summary": _Compaction,
    "context_compaction": _Compaction,
}


def _with_reference_type(item: Any) -> Any:
    """Give an item that is only an id its type, which OpenAI's SDKs let a reference leave out."""
    if isinstance(item, dict) and [name for name, value in item.items() if value is not None] == ["id"]:
        return item | {"type": "item_reference"}
    return item


Item = Annotated[
    Fields, by_type(_ITEMS, default="message", otherwise=_Unknown), BeforeValidator(_with_reference_type)
]


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def begins_with_system(items: Sequence[Item]) -> bool:
    first = next((item for item in items if not isinstance(item, AdditionalTools)), None)
    return isinstance(first, _Message) and first.role in ("system", "developer")


def refuse_media_just_sent(items: Sequence[Item]) -> None:
    """Refuse media in the newest of a request's own items, if that is a message of the user's."""
    messages = [
        (item.role, item.content)
        if isinstance(item, _Message)
        else ("system" if isinstance(item, AdditionalTools) else "", [])
        for item in items
    ]
    refuse_new_media(messages, "input")


def add_item(history: History, item: Item) -> None:
    match item:
        case _Message():
            history.say(*spoken(item.role, joined_text(item.content)))
        case _AgentMessage():
            history.say("user", joined_text(item.content))
        case _Reasoning():
            history.think(
                joined_text(item.content) or unseal(item.encrypted_content) or joined_text(item.summary)
            )
        case _FunctionCall() | _CustomCall():
            history.call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case _CallOutput():
            history.result(item.call_id, joined_text(item.output, is_result=True))
        case _Compaction():
            history.say("user", SEALED_SUMMARY)
        case _Unknown() if text := item.own_text():
            history.say(*spoken(item.type, text))
        case _Unknown():
            leave_out_item(item.type)
