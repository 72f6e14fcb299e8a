"""The items of a request's input, and their place in a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from mlxserve.server.body import Fields, by_type
from mlxserve.server.custom_tools import CUSTOM_ARGUMENT
from mlxserve.server.history import SEALED_SUMMARY, History, leave_out_item, unseal, without_media
from mlxserve.server.messages import parse_arguments
from mlxserve.server.responses.tools import AnyTool, flat_name


class _Text(Fields):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_Content = Annotated[
    list[Annotated[_Text, by_type(dict.fromkeys(_TEXT_TYPES, _Text))]],
    Field(fail_fast=True),
    BeforeValidator(_as_parts),
]


def _joined(parts: list[_Text]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Fields):
    content: _Content = Field([])
    summary: _Content = Field([])
    encrypted_content: str = ""


class _Call(Fields):
    call_id: str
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
    output: Annotated[_Content, BeforeValidator(without_media)]


class AdditionalTools(Fields):
    tools: list[AnyTool] = Field(fail_fast=True)


class Reference(Fields):
    id: str


class _Compaction(Fields):
    """Another server's summary of earlier turns, which only that server can read."""


class _Unknown(Fields):
    """An item of a tool that OpenAI runs, or of a kind that is newer than this server."""

    type: str


_ITEMS: dict[str, type[Fields]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "additional_tools": AdditionalTools,
    "item_reference": Reference,
    "compaction": _Compaction,
}
Item = Annotated[Fields, by_type(_ITEMS, default="message", otherwise=_Unknown)]


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def begins_with_system(items: Sequence[Item]) -> bool:
    first = next((item for item in items if not isinstance(item, AdditionalTools)), None)
    return isinstance(first, _Message) and first.role in ("system", "developer")


def add_item(history: History, item: Item) -> None:
    match item:
        case _Message():
            history.say("system" if item.role == "developer" else item.role, _joined(item.content))
        case _Reasoning():
            history.think(_joined(item.content) or unseal(item.encrypted_content) or _joined(item.summary))
        case _FunctionCall() | _CustomCall():
            history.call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        case _CallOutput():
            history.result(item.call_id, _joined(item.output))
        case _Compaction():
            history.say("user", SEALED_SUMMARY)
        case _Unknown():
            leave_out_item(item.type)
