"""Parses the messages, content blocks and tools of a request to the Messages API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields, by_type
from mlxserve.server.parsing.content import (
    IMAGE_PARTS,
    ContentPart,
    OtherPart,
    TextPart,
    as_parts,
    as_result_parts,
    joined_text,
    with_known_role,
)
from mlxserve.server.parsing.history import SEALED_SUMMARY, History, unseal
from mlxserve.text.reasoning import Effort

AS_BLOCKS = BeforeValidator(as_parts)
TextBlock = TextPart
_Nested = Annotated[
    list[Annotated[ContentPart, by_type({"text": TextBlock, **IMAGE_PARTS}, otherwise=OtherPart)]], AS_BLOCKS
]
_UNREAD_DOCUMENT = OtherPart(type="document")


class _DocumentSource(RequestFields):
    type: str
    data: str = ""
    content: _Nested = Field([], fail_fast=True)


class _Citations(RequestFields):
    enabled: bool = False


class DocumentBlock(ContentPart):
    source: _DocumentSource
    title: str = ""
    context: str = ""
    citations: _Citations = _Citations()

    def as_text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, joined_text(self._parts())]))

    def take_as_new(self, path: str) -> None:
        if self.citations.enabled:
            raise ApiError(f"This server does not implement citations. Leave them out of {path}.", param=path)
        for part in self._parts():
            part.take_as_new(path)

    def _parts(self) -> list[ContentPart]:
        if self.source.type == "content":
            return self.source.content
        return [TextBlock(text=self.source.data) if self.source.type == "text" else _UNREAD_DOCUMENT]


class SearchResult(ContentPart):
    title: str = ""
    source: str = ""
    content: _Nested = Field([], fail_fast=True)

    def as_text(self) -> str | None:
        return "\n".join(filter(None, [self.title, self.source, joined_text(self.content)])) or None


class CompactionBlock(ContentPart):
    """Another server's summary of earlier turns. One that failed is empty."""

    content: str = ""
    encrypted_content: str = ""

    def as_text(self) -> str | None:
        return self.content or (SEALED_SUMMARY if self.encrypted_content else None)


class ThinkingBlock(ContentPart):
    thinking: str = ""
    signature: str = ""


class ToolUse(ContentPart):
    id: str
    name: str
    input: dict[str, Any] = Field({})


class ToolReference(ContentPart):
    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


_ResultBlock = Annotated[
    ContentPart,
    by_type(
        {
            "text": TextBlock,
            "document": DocumentBlock,
            "search_result": SearchResult,
            "tool_reference": ToolReference,
            **IMAGE_PARTS,
        },
        otherwise=OtherPart,
    ),
]


class ToolResult(ContentPart):
    tool_use_id: str = ""
    content: Annotated[list[_ResultBlock], BeforeValidator(as_result_parts)] = Field([], fail_fast=True)
    is_error: bool = False


class ClientTool(RequestFields):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False


class BuiltInTool(RequestFields):
    """A tool that Anthropic runs, or whose schema only its models know."""

    type: str
    name: str = ""


AnyTool = Annotated[
    ClientTool | BuiltInTool, by_type({"custom": ClientTool}, default="custom", otherwise=BuiltInTool)
]


class NamedTool(RequestFields):
    name: str


class DefinedTool(RequestFields):
    definition: AnyTool


class ToolAddition(ContentPart):
    tool: Annotated[
        NamedTool | DefinedTool | BuiltInTool,
        by_type({"tool_reference": NamedTool, "tool_definition": DefinedTool}, otherwise=BuiltInTool),
    ]


class ToolRemoval(ContentPart):
    tool: Annotated[NamedTool | BuiltInTool, by_type({"tool_reference": NamedTool}, otherwise=BuiltInTool)]


_BLOCKS: dict[str, type[RequestFields]] = {
    "text": TextBlock,
    "document": DocumentBlock,
    "search_result": SearchResult,
    "compaction": CompactionBlock,
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolAddition,
    "tool_removal": ToolRemoval,
    **IMAGE_PARTS,
}


class EffortConfig(RequestFields):
    effort: Effort | None = None


class InputMessage(RequestFields):
    role: str
    content: Annotated[list[Annotated[ContentPart, by_type(_BLOCKS, otherwise=OtherPart)]], AS_BLOCKS] = (
        Field([], fail_fast=True)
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
            case ThinkingBlock():
                history.think(block.thinking or unseal(block.signature))
            case ToolUse():
                history.call(block.id, block.name, block.input)
            case ToolResult():
                # Templates have no mark for a failed call.
                text = ("Error: " if block.is_error else "") + joined_text(block.content, is_result=True)
                history.result(block.tool_use_id, text)
    if (text := joined_text(message.content)) or message.author != "tool":
        history.say(*with_known_role(message.role, text))
