"""A request to the Responses API, and its translation to a Turn."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mlxserve.server.body import Fields, by_type
from mlxserve.server.errors import ApiError
from mlxserve.server.history import History, ReplyOptions
from mlxserve.server.options import MAX_MESSAGES, MAX_TOOLS, Integer, StreamOptions
from mlxserve.server.responses.items import Item, add_item, as_items, begins_with_system
from mlxserve.server.responses.tools import AnyTool, BuiltInTool, Offer
from mlxserve.server.transport import Json
from mlxserve.server.turn import Turn
from mlxserve.text.grammar import JsonOutput
from mlxserve.text.reasoning import Effort, Reasoning
from mlxserve.text.template import Conversation
from mlxserve.text.tools import ToolChoice

# An answer may be three items: its reasoning, its text and a call.
_MAX_ITEMS = 2 * MAX_MESSAGES
# Open models have no such setting, but they follow instructions.
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "medium": "", "high": "Answer in full detail."}


class _ReasoningConfig(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"mode": ("standard",), "experimental": ({},)}

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _FreeFormat(Fields):
    type: Literal["text", "json_object"] = "text"

    def output(self) -> JsonOutput | None:
        return JsonOutput({"type": "object"}) if self.type == "json_object" else None


class _SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True

    def output(self) -> JsonOutput:
        return JsonOutput(self.definition)


class _TextConfig(Fields):
    format: Annotated[
        _FreeFormat | _SchemaFormat,
        by_type({"text": _FreeFormat, "json_object": _FreeFormat, "json_schema": _SchemaFormat}),
    ] = _FreeFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"


class _Mode(Fields):
    type: Literal["none", "auto", "required"] = "auto"


class _Named(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def among(self, offers: Mapping[str, Offer]) -> str:
        """The name that the model knows. A tool outside any namespace wins over one inside."""
        matches = [
            o for o in offers.values() if o.name == self.name and self.namespace in (None, o.namespace)
        ]
        if not matches:
            raise ApiError(f"tool_choice names {self.name!r}, which is not in tools.", param="tool_choice")
        return min(matches, key=lambda offer: offer.namespace is not None).tool.name


_NAMED: dict[str, type[Fields]] = {"function": _Named, "custom": _Named}


class _Allowed(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[_Named, by_type(_NAMED)]] = Field(min_length=1, max_length=MAX_TOOLS)


_Choice = Annotated[
    _Mode | _Named | _Allowed,
    by_type(dict.fromkeys(("none", "auto", "required"), _Mode) | _NAMED | {"allowed_tools": _Allowed}),
    BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
]


class Input(Fields):
    input: Annotated[list[Item], BeforeValidator(as_items)] = Field([], max_length=_MAX_ITEMS, fail_fast=True)


class ResponseRequest(ReplyOptions, Input):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ReplyOptions.unimplemented,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
    }

    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: _Choice = _Mode()
    parallel_tool_calls: bool = True
    max_tool_calls: Integer | None = None
    """Limits only hosted tools, of which none is ever called."""
    reasoning: _ReasoningConfig = _ReasoningConfig()
    text: _TextConfig = _TextConfig()
    include: list[str] = Field([], fail_fast=True)
    max_output_tokens: Integer | None = Field(None, ge=1)
    stream_options: StreamOptions = StreamOptions()
    metadata: dict[str, Any] = Field({})
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def summary(self) -> str | None:
        return self.reasoning.summary or self.reasoning.generate_summary

    def turn(self, items: Sequence[Item], offers: Mapping[str, Offer], default_system_prompt: str) -> Turn:
        """`items` is the whole conversation, with what the store had of it."""
        if "message.output_text.logprobs" in self.include:
            message = "This server gives logprobs only in /v1/chat/completions. Remove them from include."
            raise ApiError(message, param="include", code="unsupported_parameter")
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
            Reasoning(effort=self.reasoning.effort),
            output=self.text.format.output(),
            sampling=self,
            max_tokens=self.max_output_tokens,
        )

    def _tool_choice(self, offers: Mapping[str, Offer]) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, _Named):
            return ToolChoice("required", (choice.among(offers),), parallel=False)
        if isinstance(choice, _Allowed):
            names = tuple(tool.among(offers) for tool in choice.tools)
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice.type, parallel=self.parallel_tool_calls)

    def echo(self) -> Json:
        """The settings that a response repeats."""
        choice = self.tool_choice
        tools = [tool for tool in self.tools if not isinstance(tool, BuiltInTool)]
        return {name: getattr(self, name) for name in _ECHOED} | {
            "tools": [_dump(tool) for tool in tools],
            "tool_choice": choice.type if isinstance(choice, _Mode) else _dump(choice),
            "reasoning": {"effort": self.reasoning.effort, "summary": self.summary},
            "text": self.text.model_dump(by_alias=True, serialize_as_any=True),
            "background": False,
            "service_tier": "default",
            "top_logprobs": 0,
        }


_ECHOED = (
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "truncation",
)


def _dump(fields: Fields) -> Json:
    return fields.model_dump(exclude_none=True, serialize_as_any=True)
