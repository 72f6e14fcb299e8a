"""Serves POST /v1/chat/completions."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.request import Logprob
from mlxserve.server.events import TokenEvent, Usage
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import Json, LazyArray
from mlxserve.server.openai.messages import ConversationFields
from mlxserve.server.openai.writer import ChoicesWriter, WholeChoice, finite, usage_json
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.parsing.options import GenerationOptions, ThinkingOptions, TokenLimit, TopLogprobs
from mlxserve.server.parsing.tools import custom_input, forced_hosted_tool, refuse_if_only_hosted
from mlxserve.server.pipeline import respond
from mlxserve.server.turn import Turn, turn_job
from mlxserve.text.codec import TextCodec
from mlxserve.text.parts import CallArguments, CallStart, ReplyPart, merged
from mlxserve.text.tools import ToolChoice
from mlxserve.text.vocabulary import Vocabulary

_CLIENT_TOOL_TYPES = ("function", "custom")
# The types that a tool_choice has in any API, other than those of hosted tools.
_CHOICE_TYPES = (*_CLIENT_TOOL_TYPES, "allowed_tools", "any", "auto", "none", "required", "tool")


def _tool_choice(value: Any) -> ToolChoice:
    def name_in(named: Any) -> str:
        match named:
            case {"type": "function", "function": {"name": str(name)}} | {
                "type": "custom",
                "custom": {"name": str(name)},
            }:
                return name
            case {"type": str(kind)} if kind not in _CHOICE_TYPES:
                raise forced_hosted_tool(kind)
        raise ValueError(
            'Input should be "none", "auto", "required" or {"type": "function", "function": {"name": "..."}}'
        )

    match value:
        case "none" | "auto" | "required":
            return ToolChoice(value)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools},
        }:
            return ToolChoice(mode, tuple(map(name_in, tools)))
    return ToolChoice("required", (name_in(value),), parallel=False)


class ChatOptions(GenerationOptions, ThinkingOptions, ConversationFields):
    """The fields of a request for a chat completion."""

    max_tokens: TokenLimit | None = Field(None, ge=1)
    include_reasoning: bool = True
    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def turn(self) -> Turn:
        choice = self.tool_choice
        hosted = [tool.type for tool in self.tools if tool.type not in _CLIENT_TOOL_TYPES]
        refuse_if_only_hosted(hosted, choice, has_other_tools=len(hosted) < len(self.tools))
        return Turn(
            self.conversation(),
            tool_choice=replace(choice, parallel=choice.parallel and self.parallel_tool_calls),
            reasoning=self.requested_reasoning(),
            output=self.output(),
            sampling=self,
            max_tokens=self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            add_special_tokens=self.add_special_tokens,
        )


class ParsedChat:
    """A checked request for a chat completion. It is a `ChoicesRequest`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        options = parse_body(body, ChatOptions)
        self.stream, self.stream_options = options.stream, options.stream_options
        self._has_logprobs, self._shows_reasoning = options.logprobs, options.include_reasoning
        self._vocabulary = codec.vocabulary
        if options.top_logprobs and not options.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._custom_names = {t.custom.name for t in options.tools if t.type == "custom" and t.custom}
        if self._custom_names and options.stream:
            message = "A chunk has no place for a custom tool's call. Leave out stream, or use /v1/responses."
            raise ApiError(message, param="tools")
        self.job = turn_job(options.turn(), codec, max_model_len)

    def whole_choice(self, choice: WholeChoice) -> Json:
        content, reasoning = choice.content.decode(), choice.reasoning.decode()
        message: Json = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            **self._reasoning_fields(reasoning),
        }
        if calls := _calls(choice.call_parts()):
            message |= {"content": content or None, "tool_calls": list(map(self._as_offered, calls.values()))}
        entries = LazyArray(map(self._entry, choice.tokens, choice.logprobs))
        return self._choice(choice.index, entries, choice.finish_reason) | {"message": message}

    def chunk_choice(self, event: TokenEvent) -> Json | None:
        # Load tools time the first chunk, so the role waits for the first token.
        delta: Json = {"role": "assistant", "content": ""} if event.first else {}
        delta |= self._reasoning_fields(event.piece.reasoning)
        if content := event.piece.content:
            delta["content"] = content
        if calls := _calls(event.piece.parts):
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if delta or event.piece.finish_reason or self._has_logprobs:
            entries = [self._entry(event.output.token, event.output.logprob)] if event.output.logprob else []
            return self._choice(event.choice, entries, event.piece.finish_reason) | {"delta": delta}
        return None

    def usage(self, usage: Usage) -> Json:
        return usage_json(usage)

    def _reasoning_fields(self, reasoning: str) -> dict[str, str]:
        """Return the reasoning under both of its names, since clients disagree about which to read."""
        is_shown = reasoning and self._shows_reasoning
        return {"reasoning_content": reasoning, "reasoning": reasoning} if is_shown else {}

    def _as_offered(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._custom_names:
            return call
        text = custom_input(arguments)
        return {
            "id": call["id"],
            "type": "custom",
            "custom": {"name": name, "input": arguments if text is None else text},
        }

    def _choice(self, index: int, entries: LazyArray | list[Json], finish_reason: str | None) -> Json:
        logprobs = {"content": entries, "refusal": None} if self._has_logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": finish_reason}

    def _entry(self, token: int, logprob: Logprob) -> Json:
        return logprob_entry(self._vocabulary, token, logprob)


def logprob_entry(vocabulary: Vocabulary, token: int, logprob: Logprob) -> Json:
    def scored(token: int, value: float) -> Json:
        return {
            "token": vocabulary.label(token),
            "logprob": finite(value),
            "bytes": list(vocabulary.bytes_of(token)),
        }

    return scored(token, logprob.value) | {"top_logprobs": [scored(*each) for each in logprob.top]}


def _calls(parts: Iterable[ReplyPart]) -> dict[int, Json]:
    """Return the calls in these parts by index. One that began earlier has only its arguments."""
    calls: dict[int, Json] = {}
    for part in merged(parts):
        if isinstance(part, CallStart):
            calls[part.index] = {
                "id": part.id,
                "type": "function",
                "function": {"name": part.name, "arguments": ""},
            }
        elif isinstance(part, CallArguments):
            calls.setdefault(part.index, {"function": {}})["function"]["arguments"] = part.text
    return calls


async def chat_completions(request: Request) -> Response:
    return await respond(request, ParsedChat, ChoicesWriter)
