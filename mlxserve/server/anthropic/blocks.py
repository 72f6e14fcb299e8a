"""The messages of a request, their content blocks, and its tools."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from mlxserve.server.body import Fields, by_type, refuse_media
from mlxserve.server.history import SEALED_SUMMARY, leave_out_item, without_media
from mlxserve.text.reasoning import Effort


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


AS_BLOCKS = BeforeValidator(_as_blocks)


class Text(Fields):
    text: str


class _PlainSource(Fields):
    data: str


class Document(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"citations": ({"enabled": False}, {})}

    source: Annotated[_PlainSource, by_type({"text": _PlainSource})]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class SearchResult(Fields):
    title: str = ""
    source: str = ""
    content: Annotated[list[Text], AS_BLOCKS] = Field([], fail_fast=True)

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, *(block.text for block in self.content)]))


class Compaction(Fields):
    """Another server's summary of earlier turns. One that failed is empty."""

    content: str = ""
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        return self.content or (SEALED_SUMMARY if self.encrypted_content else "")


class Unknown(Fields):
    """A block of a tool that Anthropic runs, or of a kind that is newer than this server."""

    type: Annotated[str, AfterValidator(refuse_media)]


class Thinking(Fields):
    thinking: str = ""
    signature: str = ""


class ToolUse(Fields):
    id: str
    name: str
    input: dict[str, Any] = Field({})


class ToolReference(Fields):
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


_ResultBlock = Annotated[
    Text | Document | SearchResult | ToolReference | Unknown,
    by_type(
        {"text": Text, "document": Document, "search_result": SearchResult, "tool_reference": ToolReference},
        otherwise=Unknown,
    ),
]


class ToolResult(Fields):
    tool_use_id: str
    content: Annotated[list[_ResultBlock], AS_BLOCKS, BeforeValidator(without_media)] = Field(
        [], fail_fast=True
    )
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


AnyTool = Annotated[
    ClientTool | BuiltInTool, by_type({"custom": ClientTool}, default="custom", otherwise=BuiltInTool)
]


class NamedTool(Fields):
    name: str


class DefinedTool(Fields):
    definition: AnyTool


class ToolAddition(Fields):
    tool: Annotated[
        NamedTool | DefinedTool, by_type({"tool_reference": NamedTool, "tool_definition": DefinedTool})
    ]


class ToolRemoval(Fields):
    tool: Annotated[NamedTool, by_type({"tool_reference": NamedTool})]


_TextBlock = Text | Document | SearchResult | Compaction
Block = _TextBlock | Thinking | ToolUse | ToolResult | ToolAddition | ToolRemoval | Unknown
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
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, by_type(_BLOCKS, otherwise=Unknown)]], AS_BLOCKS] = Field(
        [], fail_fast=True
    )
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()


def joined_text(blocks: Iterable[Block | ToolReference]) -> str:
    texts = []
    for block in blocks:
        if isinstance(block, Unknown):
            leave_out_item(block.type)
        elif isinstance(block, _TextBlock | ToolReference) and (block.text or isinstance(block, Text)):
            texts.append(block.text)
    return "\n".join(texts)
