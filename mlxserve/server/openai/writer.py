"""Writes the replies of OpenAI's chat and text completions, which differ only within a choice."""

import math
import time
import uuid
from array import array
from collections.abc import Iterator, Sequence
from typing import Protocol

from starlette.responses import Response

from mlxserve.core.request import Logprob, Logprobs
from mlxserve.server.events import Generation, TokenEvent, Usage
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import (
    SSE_MEDIA_TYPE,
    Frames,
    Json,
    data_frame,
    data_frame_pieces,
    json_response,
)
from mlxserve.server.job import Job
from mlxserve.server.parsing.options import StreamOptions
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, ReplyPart
from mlxserve.text.reply import Finish

# OpenAI's value for a token that is all but impossible. JSON has no infinity.
LOWEST_LOGPROB = -9999.0
# A comment, because load tools take any chunk for the first token.
KEEP_ALIVE = ": keep-alive\n\n"
_DONE = "data: [DONE]\n\n"


class WholeChoice:
    """Collects one choice of a reply that is not streamed, in a few bytes a token."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.finish_reason: Finish | None = None
        self.content, self.reasoning = bytearray(), bytearray()
        self._calls: list[tuple[CallStart, bytearray]] = []
        self.prompt_logprobs: Sequence[Logprob] = ()
        self.logprobs, self.tokens, self.offsets_chars = Logprobs(), array("I"), array("I")
        """These three are filled only if logprobs were asked for."""

    def add(self, event: TokenEvent) -> None:
        output, piece = event.output, event.piece
        self.finish_reason = piece.finish_reason
        for part in piece.parts:
            if isinstance(part, AnswerText):
                self.content += part.text.encode()
            elif isinstance(part, CallStart):
                self._calls.append((part, bytearray()))
            elif isinstance(part, CallArguments):
                self._calls[-1][1].extend(part.text.encode())
            else:
                self.reasoning += part.text.encode()
        if event.first:
            self.prompt_logprobs = output.prompt_logprobs
        if output.logprob:
            self.logprobs.extend([output.logprob])
            self.tokens.append(output.token)
            self.offsets_chars.append(piece.offset_chars)

    def forget_text(self) -> None:
        """Drop the text and the logprobs so far, which a stream has sent. The calls stay."""
        self.content, self.reasoning = bytearray(), bytearray()
        self.logprobs, self.tokens, self.offsets_chars = Logprobs(), array("I"), array("I")

    def call_parts(self) -> Iterator[ReplyPart]:
        for start, arguments in self._calls:
            yield from (start, CallArguments(start.index, arguments.decode()))


class ChoicesRequest(Protocol):
    """A parsed request for a chat or text completion, which knows how its choices are written."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    job: Job
    stream: bool
    stream_options: StreamOptions

    def whole_choice(self, choice: WholeChoice) -> Json:
        """Return a choice of a reply that is not streamed. Each long array is a `LazyArray`."""

    def chunk_choice(self, event: TokenEvent) -> Json | None:
        """Return a token's choice, or None if there is nothing to send. A prompt's logprobs are lazy."""

    def usage(self, usage: Usage) -> Json: ...


def finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB) if math.isfinite(logprob) else LOWEST_LOGPROB


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def openai_error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class ChoicesWriter:
    """Writes a chat or text completion: an envelope around its choices, or one around each token's chunk."""

    media_type = SSE_MEDIA_TYPE

    def __init__(self, parsed: ChoicesRequest, generation: Generation) -> None:
        self._parsed = parsed
        self._usage = generation.usage
        self._envelope: Json = {
            "id": f"{parsed.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": generation.model.name,
            "object": parsed.chunk_object if parsed.stream else parsed.whole_object,
        }
        self._choices: list[WholeChoice] = []
        if not parsed.stream:
            self._choices = [WholeChoice(index) for index in range(len(parsed.job.requests))]
        elif parsed.stream_options.include_usage:
            self._envelope["usage"] = None

    def frames(self, event: TokenEvent) -> Frames:
        if (choice := self._parsed.chunk_choice(event)) is None:
            return ""
        chunk = self._envelope | {"choices": [choice]}
        if self._parsed.stream_options.continuous_usage_stats:
            chunk["usage"] = self._parsed.usage(self._usage)
        if event.output.prompt_logprobs:
            return data_frame_pieces(chunk | {"choices": iter([choice])})
        return data_frame(chunk)

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def ending(self) -> str:
        if not self._parsed.stream_options.include_usage:
            return _DONE
        return data_frame(self._envelope | {"choices": [], "usage": self._parsed.usage(self._usage)}) + _DONE

    def failure(self, error: ApiError) -> str:
        return data_frame(openai_error_body(error)) + _DONE

    def add(self, event: TokenEvent) -> None:
        self._choices[event.choice].add(event)

    def whole(self) -> Response:
        choices = map(self._parsed.whole_choice, self._choices)
        return json_response(self._envelope | {"choices": choices, "usage": self._parsed.usage(self._usage)})
