"""Parses a request to the Responses API, and translates it to a Turn."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import Json
from mlxserve.server.parsing.body import RequestFields, by_type
from mlxserve.server.parsing.history import History
from mlxserve.server.parsing.options import (
    MAX_MESSAGES,
    MAX_TOOLS,
    UNLIMITED_TOKENS,
    Integer,
    SingleReplyOptions,
    StreamOptions,
    TokenLimit,
)
from mlxserve.server.parsing.tools import forced_hosted_tool, refuse_if_only_hosted
from mlxserve.server.responses.items import (
    InputItem,
    add_item,
    as_items,
    begins_with_system,
    refuse_media_just_sent,
)
from mlxserve.server.responses.tools import AnyTool, BuiltInTool, OfferedTool
from mlxserve.server.turn import Turn
from mlxserve.text.prompt.template import Conversation
from mlxserve.text.tools import ToolChoice

# An answer may be three items: its reasoning, its text and a call.
MAX_ITEMS = 2 * MAX_MESSAGES
# Open models have no such setting, but they follow instructions.
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "medium": "", "high": "Answer in full detail."}


class _ReasoningConfig(RequestFields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"mode": ("standard",), "experimental": ({},)}

    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _TextConfig(RequestFields):
    verbosity: Literal["low", "medium", "high"] = "medium"


class _Mode(RequestFields):
    type: Literal["none", "auto", "required"] = "auto"


class _Named(RequestFields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def among(self, offers: Mapping[str, OfferedTool]) -> str:
        """Return the tool's name as the model knows it. One outside any namespace wins over one inside."""
        matches = [
            o for o in offers.values() if o.name == self.name and self.namespace in (None, o.namespace)
        ]
        if not matches:
            raise ApiError(f"tool_choice names {self.name!r}, which is not in tools.", param="tool_choice")
        return min(matches, key=lambda offer: offer.namespace is not None).tool.name


_NAMED: dict[str, type[RequestFields]] = {"function": _Named, "custom": _Named}


class _Allowed(RequestFields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[_Named | BuiltInTool, by_type(_NAMED, otherwise=BuiltInTool)]] = Field(
        min_length=1, max_length=MAX_TOOLS
    )


_ToolChoiceField = Annotated[
    _Mode | _Named | _Allowed | BuiltInTool,
    by_type(
        dict.fromkeys(("none", "auto", "required"), _Mode) | _NAMED | {"allowed_tools": _Allowed},
        otherwise=BuiltInTool,
    ),
    BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
]


class Input(RequestFields):
    input: Annotated[list[InputItem], BeforeValidator(as_items)] = Field(
        [], max_length=MAX_ITEMS, fail_fast=True
    )


class ResponseRequest(SingleReplyOptions, Input):
    """The fields of a request for a Response."""

    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **SingleReplyOptions.unimplemented,
        "prompt": (),
    }

    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: _ToolChoiceField = _Mode()
    parallel_tool_calls: bool = True
    max_tool_calls: Integer | None = None
    """Limits only hosted tools, of which none is ever called."""
    reasoning: _ReasoningConfig = _ReasoningConfig()
    text: _TextConfig = _TextConfig()
    include: list[str] = Field([], fail_fast=True)
    max_tokens: TokenLimit | None = Field(None, ge=1)
    stream_options: StreamOptions = StreamOptions()
    metadata: dict[str, Any] = Field({})
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_input(cls, data: Any) -> Any:
        """Refuse `messages`, which beside `previous_response_id` would otherwise be ignored in silence."""
        if isinstance(data, dict) and data.get("messages") and not data.get("input"):
            raise ApiError("This API takes the conversation in input. Rename messages.", param="messages")
        return data

    @property
    def summary(self) -> str | None:
        return self.reasoning.summary or self.reasoning.generate_summary

    def turn(
        self, items: Sequence[InputItem], offers: Mapping[str, OfferedTool], default_system_prompt: str
    ) -> Turn:
        """Return the turn. `items` is the whole conversation, with what the store had of it."""
        if "message.output_text.logprobs" in self.include:
            message = "This server gives logprobs only in /v1/chat/completions. Remove them from include."
            raise ApiError(message, param="include", code="unsupported_parameter")
        refuse_media_just_sent(self.input)
        history = History()
        # The default goes in here, or the sentence on verbosity would pass for the client's own prompt.
        history.say(
            "system", self.instructions or ("" if begins_with_system(items) else default_system_prompt)
        )
        history.say("system", _VERBOSITY_INSTRUCTIONS[self.text.verbosity])
        for item in items:
            add_item(history, item)
        if self.reasoning.context == "current_turn":
            history.forget_thinking(kept_turns=1)
        if not items or not (messages := history.messages()):
            raise ApiError("The input is empty. Send a string or a list of items.", param="input")
        return Turn(
            Conversation(
                messages, self.chat_template_kwargs, tools=[offer.tool for offer in offers.values()]
            ),
            self._tool_choice(offers),
            self.requested_reasoning(),
            output=self.output(),
            sampling=self,
            max_tokens=self.max_tokens,
        )

    def _tool_choice(self, offers: Mapping[str, OfferedTool]) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, BuiltInTool):
            raise forced_hosted_tool(choice.type)
        if isinstance(choice, _Named):
            return ToolChoice("required", (choice.among(offers),), parallel=False)
        if isinstance(choice, _Allowed):
            names = tuple(tool.among(offers) for tool in choice.tools if isinstance(tool, _Named))
            translated = ToolChoice(choice.mode, names, self.parallel_tool_calls)
            refuse_if_only_hosted(_hosted_types(choice.tools), translated, has_other_tools=bool(names))
        else:
            translated = ToolChoice(choice.type, parallel=self.parallel_tool_calls)
            refuse_if_only_hosted(_hosted_types(self.tools), translated, has_other_tools=bool(offers))
        return translated

    def _echoed_format(self) -> Json:
        schema = self.response_format.schema_fields
        if schema.definition is None:
            return {"type": self.response_format.type}
        return schema.model_dump(by_alias=True, exclude={"json_schema"}) | {"type": "json_schema"}

    def echo(self) -> Json:
        """Return the settings that a response repeats."""
        choice = self.tool_choice
        tools = [tool for tool in self.tools if not isinstance(tool, BuiltInTool)]
        return {name: getattr(self, name) for name in _ECHOED} | {
            "tools": [_dump(tool) for tool in tools],
            "tool_choice": choice.type if isinstance(choice, _Mode) else _dump(choice),
            "reasoning": {"effort": self.reasoning_effort, "summary": self.summary},
            "text": {"format": self._echoed_format(), "verbosity": self.text.verbosity},
            "max_output_tokens": None if self.max_tokens == UNLIMITED_TOKENS else self.max_tokens,
            "background": False,
            "service_tier": "default",
            "top_logprobs": 0,
        }


_ECHOED = (
    "instructions",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "truncation",
)


def _hosted_types(tools: Sequence[RequestFields]) -> list[str]:
    return [tool.type for tool in tools if isinstance(tool, BuiltInTool)]


def _dump(fields: RequestFields) -> Json:
    return fields.model_dump(exclude_none=True, serialize_as_any=True)
