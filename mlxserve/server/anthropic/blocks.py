"""The messages of a request, their content blocks, and its tools."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlxserve.server.parsing.body import Fields, by_type
from mlxserve.server.parsing.content import (
    OtherPart,
    Part,
    TextPart,
    as_parts,
    as_result_parts,
    joined_text,
    spoken,
)
from mlxserve.server.parsing.history import SEALED_SUMMARY, History, unseal
from mlxserve.text.reasoning import Effort

AS_BLOCKS = BeforeValidator(as_parts)
Text = TextPart
_Nested = Annotated[list[Annotated[Part, by_type({"text": Text}, otherwise=OtherPart)]], AS_BLOCKS]
_UNREAD_DOCUMENT = OtherPart(type="document")


class _Source(Fields):
    type: str
    data: str = ""
    content: _Nested = Field([], fail_fast=True)


class _Citations(Fields):
    enabled: bool = False


class Document(Part):
    source: _Source
    title: str = ""
    context: str = ""
    citations: _Citations = _Citations()

    def as_text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, joined_text(self._parts())]))

    def refusal(self, path: str) -> str | None:
        if self.citations.enabled:
            return f"This server does not implement citations. Leave them out of {path}."
        return next(filter(None, (part.refusal(path) for part in self._parts())), None)

    def _parts(self) -> list[Part]:
        if self.source.type == "content":
            return self.source.content
        return [Text(text=self.source.data) if self.source.type == "text" else _UNREAD_DOCUMENT]


class SearchResult(Part):
    title: str = ""
    source: str = ""
    content: _Nested = Field([], fail_fast=True)

    def as_text(self) -> str | None:
        return "\n".join(filter(None, [self.title, self.source, joined_text(self.content)])) or None


class Compaction(Part):
    """Another server's summary of earlier turns. One that failed is empty."""

    content: str = ""
    encrypted_content: str = ""

    def as_text(self) -> str | None:
        return self.content or (SEALED_SUMMARY if self.encrypted_content else None)


class Thinking(Part):
    thinking: str = ""
    signature: str = ""


class ToolUse(Part):
    id: str
    name: str
    input: dict[str, Any] = Field({})


class ToolReference(Part):
    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


_ResultBlock = Annotated[
    Part,
    by_type(
        {"text": Text, "document": Document, "search_result": SearchResult, "tool_reference": ToolReference},
        otherwise=OtherPart,
    ),
]


class ToolResult(Part):
    tool_use_id: str = ""
    content: Annotated[list[_ResultBlock], BeforeValidator(as_result_parts)] = Field([], fail_fast=True)
    is_error: bool = False


class ClientTool(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False


class BuiltInTool(Fields):
    """One that Anthropic runs, or whose schema only its models know."""

    type: str
    name: str = ""


AnyTool = Annotated[
    ClientTool | BuiltInTool, by_type({"custom": ClientTool}, default="custom", otherwise=BuiltInTool)
]


class NamedTool(Fields):
    name: str


class DefinedTool(Fields):
    definition: AnyTool


class ToolAddition(Part):
    tool: Annotated[
        NamedTool | DefinedTool | BuiltInTool,
        by_type({"tool_reference": NamedTool, "tool_definition": DefinedTool}, otherwise=BuiltInTool),
    ]


class ToolRemoval(Part):
    tool: Annotated[NamedTool | BuiltInTool, by_type({"tool_reference": NamedTool}, otherwise=BuiltInTool)]


_BLOCKS: dict[str, type[Fields]] = {
    "text": Text,
    "document": Document,
    "search_result": SearchResult,
    "compaction": Compaction,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolAddition,
    "tool_removal": ToolRemoval,
}


class EffortConfig(Fields):
    effort: Effort | None = None


class InputMessage(Fields):
    role: str
    content: Annotated[list[Annotated[Part, by_type(_BLOCKS, otherwise=OtherPart)]], AS_BLOCKS] = Field(
        [], fail_fast=True
    )
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()

    @property
    def author(self) -> str:
        """The role, or "tool" for results. Agents put the files that a tool read beside its result."""
        return "tool" if any(isinstance(block, ToolResult) for block in self.content) else self.role


def add_message(history: History, message: InputMessage) -> None:
    for block in message.content:
        match block:
            case Thinking():
                history.think(block.thinking or unseal(block.signature))
            case ToolUse():
                history.call(block.id, block.name, block.input)
            case ToolResult():
                # Templates have no mark for a failed call.
                text = ("Error: " if block.is_error else "") + joined_text(block.content, is_result=True)
                history.result(block.tool_use_id, text)
    if (text := joined_text(message.content)) or message.author != "tool":
        history.say(*spoken(message.role, text))
