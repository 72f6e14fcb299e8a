"""The messages of a request, their content blocks, and its tools."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mlxserve.server.body import Fields, by_type
from mlxserve.server.history import without_media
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
    Text | Document | ToolReference,
    by_type({"text": Text, "document": Document, "tool_reference": ToolReference}),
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


Block = Text | Document | Thinking | ToolUse | ToolResult | ToolAddition | ToolRemoval
_BLOCKS: dict[str, type[Fields]] = {
    "text": Text,
    "document": Document,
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
    content: Annotated[list[Annotated[Block, by_type(_BLOCKS)]], AS_BLOCKS] = Field([], fail_fast=True)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()


def joined_text(blocks: Iterable[Block | ToolReference]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, Text | Document | ToolReference))
