"""POST /v1/chat/completions"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.server.body import parse_body
from mlxserve.server.custom_tools import custom_input
from mlxserve.server.errors import ApiError
from mlxserve.server.events import Event, Usage
from mlxserve.server.messages import ConversationFields
from mlxserve.server.openai_api import answer, finite, usage_json
from mlxserve.server.options import GenerationOptions, Integer, TopLogprobs
from mlxserve.server.transport import Json
from mlxserve.server.turn import Turn, turn_job
from mlxserve.text.codec import TextCodec
from mlxserve.text.parts import CallArguments, CallStart, Part, merged
from mlxserve.text.tools import ToolChoice


def _tool_choice(value: Any) -> ToolChoice:
    def name_in(named: Any) -> str:
        match named:
            case {"type": "function", "function": {"name": str(name)}} | {
                "type": "custom",
                "custom": {"name": str(name)},
            }:
                return name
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


class ChatOptions(GenerationOptions, ConversationFields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationOptions.unimplemented,
        **ConversationFields.unimplemented,
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_reasoning": (True,),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }

    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


class ChatCall:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        self.options = options = parse_body(body, ChatOptions)
        self._vocabulary = codec.vocabulary
        if options.top_logprobs and not options.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._custom_names = {t.custom.name for t in options.tools if t.type == "custom" and t.custom}
        if self._custom_names and options.stream:
            message = "A chunk has no place for a custom tool's call. Leave out stream, or use /v1/responses."
            raise ApiError(message, param="tools")
        choice = options.tool_choice
        turn = Turn(
            options.conversation(),
            tool_choice=replace(choice, parallel=choice.parallel and options.parallel_tool_calls),
            reasoning=options.reasoning(),
            output=options.output(),
            sampling=options,
            max_tokens=options.max_completion_tokens or options.max_tokens,
            logprobs=options.top_logprobs if options.logprobs else None,
            add_special_tokens=options.add_special_tokens,
        )
        self.job = turn_job(turn, codec, max_model_len)

    def whole_choice(self, events: Sequence[Event]) -> Json:
        content = "".join(event.piece.content for event in events)
        reasoning = "".join(event.piece.reasoning for event in events)
        message: Json = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            **_reasoning_fields(reasoning),
        }
        if calls := _calls([part for event in events for part in event.piece.parts]):
            message |= {"content": content or None, "tool_calls": list(map(self._as_offered, calls.values()))}
        return self._choice(events) | {"message": message}

    def chunk_choice(self, event: Event) -> Json | None:
        # Load tools time the first chunk, so the role waits for the first token.
        delta: Json = {"role": "assistant", "content": ""} if event.first else {}
        delta |= _reasoning_fields(event.piece.reasoning)
        if event.piece.content:
            delta["content"] = event.piece.content
        if calls := _calls(event.piece.parts):
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if delta or event.piece.finish_reason or self.options.logprobs:
            return self._choice([event]) | {"delta": delta}
        return None

    def usage(self, usage: Usage) -> Json:
        return usage_json(usage)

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

    def _choice(self, events: Sequence[Event]) -> Json:
        return {
            "index": events[0].choice,
            "logprobs": self._logprobs(events) if self.options.logprobs else None,
            "finish_reason": events[-1].piece.finish_reason,
        }

    def _logprobs(self, events: Sequence[Event]) -> Json:
        entries = [
            self._scored(event.output.token, logprob.value)
            | {"top_logprobs": [self._scored(token, value) for token, value in logprob.top]}
            for event in events
            if (logprob := event.output.logprob)
        ]
        return {"content": entries, "refusal": None}

    def _scored(self, token: int, logprob: float) -> Json:
        label, data = self._vocabulary.label(token), self._vocabulary.bytes_of(token)
        return {"token": label, "logprob": finite(logprob), "bytes": list(data)}


def _calls(parts: Sequence[Part]) -> dict[int, Json]:
    """By index. A call that began before these parts has only its arguments."""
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


def _reasoning_fields(reasoning: str) -> dict[str, str]:
    """Clients disagree about the name."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


async def chat_completions(request: Request) -> Response:
    return await answer(request, ChatCall)
