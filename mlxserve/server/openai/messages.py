"""Parses OpenAI's chat messages and tools, and translates them to what templates expect."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, model_validator
from pydantic_core import from_json

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields, by_type, without_lone_surrogates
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
from mlxserve.server.parsing.history import leave_out_item, leave_out_tool
from mlxserve.server.parsing.options import MAX_MESSAGES, MAX_TOOLS
from mlxserve.server.parsing.tools import CUSTOM_ARGUMENT, InputGrammar, custom_tool
from mlxserve.text.prompt.template import Conversation, Message
from mlxserve.text.tools import Tool

# The second is from OpenAI's first API for tools, and the third is Llama's.
_RESULT_ROLES = ("tool", "function", "ipython")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class _Refusal(TextPart):
    text: str = Field(alias="refusal")


def _as_parts(content: Any, message: ValidationInfo) -> Any:
    is_result = (message.data or {}).get("role") in _RESULT_ROLES
    return as_result_parts(content) if is_result else as_parts(content)


def parse_arguments(arguments: Any) -> Any:
    """Return a call's arguments as a mapping, even if they are empty or cut off. Templates need one."""
    if not isinstance(arguments, str):
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}
    try:
        text = without_lone_surrogates(arguments.strip().encode() or b"{}")
        parsed = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


class FunctionCall(RequestFields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(parse_arguments)] = Field({})


class ToolCall(RequestFields):
    id: str = ""
    type: str = "function"
    function: FunctionCall | None = None
    """None in the call of a tool that another server ran."""


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return call | {
                "type": "function",
                "function": {"name": name, "arguments": {CUSTOM_ARGUMENT: text}},
            }
    return call


def _as_image(image: Any) -> Any:
    return image if isinstance(image, dict) else {"data": image}


class ChatMessage(RequestFields):
    role: str
    content: Annotated[
        list[
            Annotated[
                ContentPart,
                by_type({"text": TextPart, "refusal": _Refusal, **IMAGE_PARTS}, otherwise=OtherPart),
            ]
        ],
        BeforeValidator(_as_parts),
    ] = Field(default_factory=list, fail_fast=True)
    name: str | None = Field(None, validation_alias=AliasChoices("name", "tool_name"))
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices(*_REASONING_FIELDS))
    refusal: str = ""
    tool_calls: list[Annotated[ToolCall, BeforeValidator(_as_function_call)]] = Field(
        default_factory=list, fail_fast=True
    )
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    audio: dict[str, Any] | None = None
    images: list[Annotated[ImagePart, BeforeValidator(_as_image)]] = Field(
        default_factory=list, fail_fast=True
    )
    """Ollama's place for them."""
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))
    """On a last message of the assistant's, DeepSeek's and Moonshot's way to have it continued."""

    @model_validator(mode="before")
    @classmethod
    def _without_unreadable_reasoning(cls, data: Any) -> Any:
        """Ignore reasoning that is not text. Some clients keep objects of their own under these names."""
        if not isinstance(data, dict) or data.keys().isdisjoint(_REASONING_FIELDS):
            return data
        return {k: v for k, v in data.items() if k not in _REASONING_FIELDS or isinstance(v, str)}

    def parts(self) -> list[ContentPart]:
        if not self.images and not self.audio:
            return self.content
        return [*self.images, *self.content, *[OtherPart(type="audio")] * bool(self.audio)]

    def for_template(self) -> Message:
        is_result = self.role in _RESULT_ROLES
        text = joined_text(self.parts(), is_result=is_result) or self.refusal
        role = "tool" if is_result else self.role
        if role not in ("tool", "developer"):
            role, text = with_known_role(role, text)
        optional: dict[str, Any] = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_call_id": self.tool_call_id,
        }
        if role == "assistant":
            # Templates ask whether a key is present, so an empty list would read as a turn of tool calls.
            optional["tool_calls"] = self._calls() or None
        return {"role": role, "content": text} | {
            key: value for key, value in optional.items() if value is not None
        }

    def _calls(self) -> list[Message]:
        calls: list[Message] = []
        for call in self.tool_calls or (
            [ToolCall(function=self.function_call)] if self.function_call else []
        ):
            if call.function:
                function = {"name": call.function.name, "arguments": call.function.arguments}
                calls.append({"id": call.id, "type": "function", "function": function})
            else:
                leave_out_item(call.type)
        return calls


class FunctionDefinition(RequestFields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False


class CustomFormat(RequestFields):
    grammar: InputGrammar = InputGrammar()


class CustomDefinition(RequestFields):
    name: str
    description: str = ""
    format: CustomFormat = CustomFormat()


class ToolDefinition(RequestFields):
    type: str = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None


class ConversationFields(RequestFields):
    """The fields of a chat that make its prompt."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ToolDefinition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    """Off, because a template writes the special tokens that the model needs."""

    def conversation(self) -> Conversation:
        refuse_new_media([(message.role, message.parts()) for message in self.messages], "messages")
        last = self.messages[-1]
        is_continued = self.continue_final_message or (last.prefix and last.role == "assistant")
        if self.add_generation_prompt and is_continued:
            message = "add_generation_prompt and continue_final_message cannot both be true. Choose one."
            raise ApiError(message, param="continue_final_message")
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not is_continued,
            continue_final_message=is_continued,
            tools=self._offered_tools(),
        )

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
