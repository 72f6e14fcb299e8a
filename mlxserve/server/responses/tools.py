"""Function, custom and namespaced tools, all offered to the model as plain functions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from mlxserve.server.body import Fields, by_type
from mlxserve.server.errors import ApiError
from mlxserve.server.history import leave_out_tool
from mlxserve.text.tools import Tool

CUSTOM_ARGUMENT = "input"
"""Open models call only functions, so a custom tool is one with this single string for an argument."""


class FunctionTool(Fields):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False

    def translated(self, name: str, preface: str) -> Tool:
        return Tool(name, preface + self.description, self.parameters, self.strict)


class _InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Fields):
    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str = ""
    format: _InputFormat = _InputFormat()

    def translated(self, name: str, preface: str) -> Tool:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        is_regex = self.format.syntax == "regex" and bool(self.format.definition)
        if is_regex:
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.definition:
            text["description"] += f" It must follow this Lark grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return Tool(name, preface + self.description, schema | {"additionalProperties": False}, is_regex)


_CALLABLE: dict[str, type[Fields]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type(_CALLABLE)]] = Field(fail_fast=True)


class BuiltInTool(Fields):
    """One that OpenAI runs, or whose schema only its models know."""

    type: str


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | BuiltInTool,
    by_type(_CALLABLE | {"namespace": Namespace}, otherwise=BuiltInTool),
]


@dataclass(frozen=True)
class Offer:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    # The namespaces of MCP servers may end in the separator already.
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offers(tools: Iterable[AnyTool]) -> dict[str, Offer]:
    """By the name that the model calls."""
    by_name: dict[str, Offer] = {}
    for offer in _flattened(tools):
        if by_name.setdefault(offer.tool.name, offer) != offer:
            raise ApiError(f"Two tools have the name {offer.tool.name!r}. Rename one.", param="tools")
    return by_name


def _flattened(tools: Iterable[AnyTool], group: Namespace | None = None) -> Iterator[Offer]:
    namespace = group.name if group else None
    # A group's description may be long, so only its first tool has it.
    preface = f"{group.name}: {group.description}\n\n" if group and group.description else ""
    for tool in tools:
        if isinstance(tool, BuiltInTool):
            leave_out_tool(tool.type)
        elif isinstance(tool, Namespace):
            yield from _flattened(tool.tools, tool)
        else:
            translated = tool.translated(flat_name(namespace, tool.name), preface)
            yield Offer(translated, tool.name, namespace, isinstance(tool, CustomTool))
            preface = ""


def custom_input(arguments: str) -> str | None:
    """As much of a custom tool's input as these arguments, or this start of them, hold."""
    try:
        parsed = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return None
    text = parsed.get(CUSTOM_ARGUMENT) if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else None
