"""Parses function, custom and namespaced tools, which are all offered to the model as plain functions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields, by_type
from mlxserve.server.parsing.history import leave_out_tool
from mlxserve.server.parsing.tools import InputGrammar, custom_tool
from mlxserve.text.tools import Tool


class FunctionTool(RequestFields):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False

    def translated(self, name: str, preface: str) -> Tool:
        return Tool(name, preface + self.description, self.parameters, self.strict)


class _InputFormat(InputGrammar):
    type: Literal["text", "grammar"] = "text"


class CustomTool(RequestFields):
    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str = ""
    format: _InputFormat = _InputFormat()

    def translated(self, name: str, preface: str) -> Tool:
        return custom_tool(name, preface + self.description, self.format)


_CALLABLE: dict[str, type[RequestFields]] = {"function": FunctionTool, "custom": CustomTool}


class ToolNamespace(RequestFields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type(_CALLABLE)]] = Field(fail_fast=True)


class BuiltInTool(RequestFields):
    """A tool that OpenAI runs, or whose schema only its models know."""

    type: str


AnyTool = Annotated[
    FunctionTool | CustomTool | ToolNamespace | BuiltInTool,
    by_type(_CALLABLE | {"namespace": ToolNamespace}, otherwise=BuiltInTool),
]


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    # The namespaces of MCP servers may end in the separator already.
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offers(tools: Iterable[AnyTool]) -> dict[str, OfferedTool]:
    """Return the tools by the name that the model calls."""
    by_name: dict[str, OfferedTool] = {}
    for offer in _flattened(tools):
        if by_name.setdefault(offer.tool.name, offer) != offer:
            raise ApiError(f"Two tools have the name {offer.tool.name!r}. Rename one.", param="tools")
    return by_name


def _flattened(tools: Iterable[AnyTool], group: ToolNamespace | None = None) -> Iterator[OfferedTool]:
    namespace = group.name if group else None
    # A group's description may be long, so only its first tool has it.
    preface = f"{group.name}: {group.description}\n\n" if group and group.description else ""
    for tool in tools:
        if isinstance(tool, BuiltInTool):
            leave_out_tool(tool.type)
        elif isinstance(tool, ToolNamespace):
            yield from _flattened(tool.tools, tool)
        else:
            translated = tool.translated(flat_name(namespace, tool.name), preface)
            yield OfferedTool(translated, tool.name, namespace, isinstance(tool, CustomTool))
            preface = ""
