"""Writes Ollama's replies, as one JSON object or as a line of JSON for each piece."""

import itertools
import time
from array import array
from datetime import UTC, datetime

from pydantic_core import from_json, to_json
from starlette.responses import Response

from mlxserve.core.request import tiles_within
from mlxserve.server.events import Generation, TokenEvent
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import (
    NDJSON_MEDIA_TYPE,
    Frames,
    Json,
    LazyArray,
    json_line,
    json_line_pieces,
    json_response,
)
from mlxserve.server.monitoring.record import RequestRecord
from mlxserve.server.ollama.request import ParsedOllama
from mlxserve.server.openai.chat import logprob_entry
from mlxserve.server.openai.writer import WholeChoice
from mlxserve.text.parts import CallArguments, CallStart


def ollama_error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


def nanoseconds(seconds: float) -> int:
    """Clients divide by a duration, so none is zero."""
    return max(int(seconds * 1e9), 1)


def durations(record: RequestRecord) -> Json:
    total_seconds = time.monotonic() - record.began_at
    return {
        "total_duration": nanoseconds(total_seconds),
        "load_duration": nanoseconds(record.read_load_seconds()),
    }


def piece(
    model: str, is_chat: bool, content: str = "", thinking: str = "", calls: list[Json] | None = None
) -> Json:
    """Return what every line has. Some clients need all of it even where there is no text."""
    optional = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    text = (
        {"message": {"role": "assistant", "content": content} | optional}
        if is_chat
        else {"response": content} | optional
    )
    return {"model": model, "created_at": timestamp(time.time()), **text, "done": False}


class OllamaWriter:
    """Writes one reply of /api/chat or /api/generate."""

    media_type = NDJSON_MEDIA_TYPE

    def __init__(self, parsed: ParsedOllama, generation: Generation, model_name: str) -> None:
        """`model_name` is the one that the request used, which clients look for in the reply."""
        self._parsed, self._generation, self._name = parsed, generation, model_name
        self._vocabulary = generation.model.codec().vocabulary
        self._choice = WholeChoice(0)
        self._generated = array("I")

    def frames(self, event: TokenEvent) -> Frames:
        self.add(event)
        reply = self._take(with_calls=event.piece.finish_reason is not None)
        if event.piece.finish_reason:
            # Many clients read no text from the last line.
            return itertools.chain(
                json_line_pieces(reply) if reply else (), json_line_pieces(self._done(self._piece()))
            )
        return "".join(json_line_pieces(reply)) if reply else ""

    def keep_alive(self) -> str:
        return json_line(self._piece())

    def ending(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return json_line(ollama_error_body(error))

    def add(self, event: TokenEvent) -> None:
        self._choice.add(event)
        if self._parsed.returns_context:
            self._generated.append(event.output.token)

    def whole(self) -> Response:
        return json_response(self._done(self._take(with_calls=True) or self._piece()))

    def _piece(self, content: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        return piece(self._name, self._parsed.is_chat, content, thinking, calls)

    def _take(self, with_calls: bool) -> Json | None:
        """Return what has come since the last call, or None if nothing has."""
        choice, calls = self._choice, self._calls() if with_calls else []
        if not (choice.content or choice.reasoning or choice.tokens or calls):
            return None
        reply = self._piece(choice.content.decode(), choice.reasoning.decode(), calls)
        if choice.tokens:
            entries = map(logprob_entry, itertools.repeat(self._vocabulary), choice.tokens, choice.logprobs)
            reply["logprobs"] = LazyArray(entries)
        choice.forget_text()
        return reply

    def _calls(self) -> list[Json]:
        calls: list[Json] = []
        for part in self._choice.call_parts():
            if isinstance(part, CallStart):
                calls.append({"id": part.id, "function": {"index": part.index, "name": part.name}})
            elif isinstance(part, CallArguments):
                # A model may write a number such as 1e999, which parses to infinity.
                arguments = to_json(from_json(part.text or "{}"), inf_nan_mode="null")
                calls[-1]["function"]["arguments"] = from_json(arguments)
        return calls

    def _done(self, reply: Json) -> Json:
        usage, record = self._generation.usage, self._generation.record
        if self._parsed.returns_context:
            request = self._generation.job.requests[0]
            # Without its pixels, an image's tokens would mean nothing in the next request.
            texts = (
                token
                for at, token in enumerate(request.prompt)
                if not tiles_within(request.tiles, at, at + 1)
            )
            reply["context"] = LazyArray(
                itertools.chain(texts if request.tiles else request.prompt, self._generated)
            )
        # The first token comes with the prefill, and clients divide the count of all by this time.
        decode_seconds = record.decode_seconds * usage.completion_tokens / max(usage.completion_tokens - 1, 1)
        return reply | {
            "done": True,
            "done_reason": "length" if self._choice.finish_reason == "length" else "stop",
            **durations(record),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(record.prefill_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(decode_seconds or record.prefill_seconds),
        }
