"""What OpenAI's two completion APIs share: the course of a request, the envelope and usage."""

import math
import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Protocol

from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.request import Logprob, Logprobs
from mlxserve.server.events import Event, Generation, Usage
from mlxserve.server.http.streaming import (
    EventStream,
    Json,
    data_frame,
    data_frame_pieces,
    json_response,
    until_disconnect,
)
from mlxserve.server.job import Job
from mlxserve.server.parsing.options import StreamOptions
from mlxserve.server.pipeline import prepare_request
from mlxserve.text.codec import TextCodec
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, Part
from mlxserve.text.reply import Finish

# OpenAI's value for a token that is all but impossible. JSON has no infinity.
LOWEST_LOGPROB = -9999.0
# A comment, because load tools take any chunk for the first token.
_KEEP_ALIVE = ": keep-alive\n\n"
_DONE = "data: [DONE]\n\n"


class WholeChoice:
    """All of one choice of a reply that is not streamed, in a few bytes a token."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.finish_reason: Finish | None = None
        self.content, self.reasoning = bytearray(), bytearray()
        self._calls: list[tuple[CallStart, bytearray]] = []
        self.prompt_logprobs: Sequence[Logprob] = ()
        self.logprobs, self.tokens, self.offsets_chars = Logprobs(), array("I"), array("I")
        """These three are filled only if logprobs were asked for."""

    def add(self, event: Event) -> None:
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

    def call_parts(self) -> Iterator[Part]:
        for start, arguments in self._calls:
            yield from (start, CallArguments(start.index, arguments.decode()))


class Call(Protocol):
    """One checked request to an API, and the way that API writes a choice. It keeps little of the body."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    job: Job
    stream_options: StreamOptions

    def whole_choice(self, choice: WholeChoice) -> Json:
        """Its long arrays are `Rows`."""

    def chunk_choice(self, event: Event) -> Json | None:
        """None when the event has nothing to tell. With a prompt's logprobs, its arrays are `Rows`."""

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


async def answer(request: Request, prepare: Callable[[bytes, TextCodec, int], Call]) -> Response:
    call, model, generation = await prepare_request(request, prepare)
    envelope = {
        "id": f"{call.id_prefix}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": model.name,
    }
    if call.job.reply_format.streamed:
        frames = _Frames(call, generation, envelope | {"object": call.chunk_object})
        return EventStream(frames.all(), frames.keep_alive, lambda error: data_frame(error.body()) + _DONE)
    whole = _whole(call, generation, envelope | {"object": call.whole_object})
    return await until_disconnect(request.receive, whole)


async def _whole(call: Call, generation: Generation, envelope: Json) -> Response:
    choices = [WholeChoice(index) for index in range(len(call.job.requests))]
    async with aclosing(generation.events()) as events:
        async for event in events:
            choices[event.choice].add(event)
    usage = call.usage(generation.usage)
    return json_response(envelope | {"choices": map(call.whole_choice, choices), "usage": usage})


class _Frames:
    """The frames of a streamed reply. One that holds a prompt's logprobs is sent in pieces."""

    def __init__(self, call: Call, generation: Generation, envelope: Json) -> None:
        self._call = call
        self._generation = generation
        self._envelope = envelope | ({"usage": None} if call.stream_options.include_usage else {})
        self._is_within_frame = False

    def keep_alive(self) -> str:
        return "" if self._is_within_frame else _KEEP_ALIVE

    async def all(self) -> AsyncGenerator[str, None]:
        call, usage = self._call, self._generation.usage
        async with aclosing(self._generation.events()) as events:
            async for event in events:
                if (choice := call.chunk_choice(event)) is None:
                    continue
                chunk = self._envelope | {"choices": [choice]}
                if call.stream_options.continuous_usage_stats:
                    chunk["usage"] = call.usage(usage)
                if not event.output.prompt_logprobs:
                    yield data_frame(chunk)
                    continue
                self._is_within_frame = True
                async for piece in data_frame_pieces(chunk | {"choices": iter([choice])}):
                    yield piece
                self._is_within_frame = False
        if call.stream_options.include_usage:
            yield data_frame(self._envelope | {"choices": [], "usage": call.usage(usage)})
        yield _DONE
