"""What OpenAI's two completion APIs share: the course of a request, the envelope and usage."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.course import begin
from mlxserve.server.events import Event, Generation, Usage
from mlxserve.server.job import Job
from mlxserve.server.options import GenerationOptions
from mlxserve.server.transport import EventStream, Json, data_frame, until_disconnect
from mlxserve.text.codec import TextCodec

# OpenAI's value for a token that is all but impossible. JSON has no infinity.
LOWEST_LOGPROB = -9999.0
# A comment, because load tools take any chunk for the first token.
_KEEP_ALIVE = ": keep-alive\n\n"
_DONE = "data: [DONE]\n\n"


class Call(Protocol):
    """One checked request to an API, and the way that API writes a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    job: Job

    @property
    def options(self) -> GenerationOptions: ...

    def whole_choice(self, events: Sequence[Event]) -> Json: ...

    def chunk_choice(self, event: Event) -> Json | None:
        """None when the event has nothing to tell."""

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
    call, model, generation = await begin(request, prepare)
    envelope = {
        "id": f"{call.id_prefix}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": model.name,
    }
    if call.options.stream:
        frames = _frames(call, generation, envelope | {"object": call.chunk_object})
        return EventStream(frames, lambda: _KEEP_ALIVE, lambda error: data_frame(error.body()) + _DONE)
    whole = _whole(call, generation, envelope | {"object": call.whole_object})
    return await until_disconnect(request.receive, whole)


async def _whole(call: Call, generation: Generation, envelope: Json) -> Response:
    by_choice: list[list[Event]] = [[] for _ in call.job.requests]
    async with aclosing(generation.events()) as events:
        async for event in events:
            by_choice[event.choice].append(event)

    def write() -> Response:
        choices = [call.whole_choice(choice_events) for choice_events in by_choice]
        return JSONResponse(envelope | {"choices": choices, "usage": call.usage(generation.usage)})

    # With logprobs for long prompts this is a lot of work.
    return await asyncio.to_thread(write)


async def _frames(call: Call, generation: Generation, envelope: Json) -> AsyncGenerator[str, None]:
    options = call.options.stream_options
    if options.include_usage:
        envelope = envelope | {"usage": None}
    async with aclosing(generation.events()) as events:
        async for event in events:
            if event.output.prompt_logprobs:
                choice = await asyncio.to_thread(call.chunk_choice, event)
            else:
                choice = call.chunk_choice(event)
            if choice is None:
                continue
            chunk = envelope | {"choices": [choice]}
            if options.continuous_usage_stats:
                chunk["usage"] = call.usage(generation.usage)
            yield data_frame(chunk)
    if options.include_usage:
        yield data_frame(envelope | {"choices": [], "usage": call.usage(generation.usage)})
    yield _DONE
