"""OpenAI's chat messages, and their translation to what templates expect."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo
from pydantic_core import from_json

from mlxserve.server.body import Fields
from mlxserve.server.custom_tools import CUSTOM_ARGUMENT, InputGrammar, custom_tool
from mlxserve.server.errors import ApiError
from mlxserve.server.history import leave_out_tool, without_media
from mlxserve.server.options import MAX_MESSAGES, MAX_TOOLS, Integer
from mlxserve.text.reasoning import Effort, Reasoning
from mlxserve.text.template import Conversation, Message
from mlxserve.text.tools import Tool

_QUOTED_TYPE_CHARS = 40


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise ValueError('A content part should look like {"type": "text", "text": "..."}')
    if kind not in ("text", "refusal"):
        raise ValueError(f"This server reads only text. Remove the {kind[:_QUOTED_TYPE_CHARS]!r} part")
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f'A {kind} part needs a string in "{kind}"')
    return text


def _join_parts(content: Any, message: ValidationInfo) -> Any:
    if (message.data or {}).get("role") == "tool":
        content = without_media(content)
    return "\n".join(_part_text(part) for part in content) if isinstance(content, list) else content


def parse_arguments(arguments: Any) -> Any:
    """Templates iterate over arguments, so even those that a model left empty or cut off become a mapping."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


class FunctionCall(Fields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(parse_arguments)] = Field({})


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return call | {
                "type": "function",
                "function": {"name": name, "arguments": {CUSTOM_ARGUMENT: text}},
            }
    return call


class ChatMessage(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[Annotated[ToolCall, BeforeValidator(_as_function_call)]] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    def for_template(self) -> Message:
        # Templates ask whether a key is present, so an empty list would read as a turn of tool calls.
        return self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})


class FunctionDefinition(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False


class CustomFormat(Fields):
    grammar: InputGrammar = InputGrammar()


class CustomDefinition(Fields):
    name: str
    description: str = ""
    format: CustomFormat = CustomFormat()


class ToolDefinition(Fields):
    type: str = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None


class ConversationFields(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "chat_template": (),
        "documents": ([],),
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ToolDefinition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    reasoning_effort: Effort | None = None
    thinking_token_budget: Integer | None = Field(
        None, ge=0, validation_alias=AliasChoices("thinking_token_budget", "thinking_budget")
    )
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    """Off, because a template writes the special tokens that the model needs."""

    def conversation(self) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            message = "add_generation_prompt and continue_final_message cannot both be true. Choose one."
            raise ApiError(message, param="continue_final_message")
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            tools=self._offered_tools(),
        )

    def reasoning(self) -> Reasoning:
        return Reasoning(effort=self.reasoning_effort, budget_tokens=self.thinking_token_budget)

    def _offered_tools(self) -> list[Tool]:
        tools = []
        for position, tool in enumerate(self.tools):
            if tool.type == "function" and (function := tool.function):
                tools.append(Tool(function.name, function.description, function.parameters, function.strict))
            elif tool.type == "custom" and (custom := tool.custom):
                tools.append(custom_tool(custom.name, custom.description, custom.format.grammar))
            elif tool.type in ("function", "custom"):
                message = (
                    f'A tool should look like {{"type": "{tool.type}", "{tool.type}": {{"name": "..."}}}}.'
                )
                raise ApiError(message, param=f"tools[{position}]")
            else:
                leave_out_tool(tool.type)
        return tools
