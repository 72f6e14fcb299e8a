"""What OpenAI's two completion APIs share: the course of a request, the envelope and usage."""

import asyncio
import json
import logging
import math
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.body import read_body
from mlxserve.server.errors import EXPECTED_ERRORS, as_api_error
from mlxserve.server.events import Event, Generation, Usage
from mlxserve.server.job import Job
from mlxserve.server.model import requested_model
from mlxserve.server.options import GenerationOptions
from mlxserve.server.transport import EventStream, until_disconnect
from mlxserve.text.codec import TextCodec

logger = logging.getLogger(__name__)

Json = dict[str, Any]
# OpenAI's value for a token that is all but impossible. JSON has no infinity.
LOWEST_LOGPROB = -9999.0
# ASCII only, because some clients split a stream at U+2028 and U+0085 as they do at a newline.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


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
    """`prepare` takes the body and the context limit. It runs in a thread, as it templates and tokenises."""
    arrived_at = time.time()
    body = await read_body(request)
    model = await requested_model(request, body)
    info = await until_disconnect(request.receive, model.engine.describe(arrived_at))
    call = await asyncio.to_thread(lambda: prepare(body, model.codec(), info.max_model_len))
    model.engine.admit(len(call.job.requests))
    generation = Generation(model, call.job, request.app.state.metrics, arrived_at)
    envelope = {
        "id": f"{call.id_prefix}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": model.name,
    }
    if call.options.stream:
        return EventStream(_frames(call, generation, envelope | {"object": call.chunk_object}))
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
    has_begun = False
    try:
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
                yield _frame(chunk)
                has_begun = True
        if options.include_usage:
            yield _frame(envelope | {"choices": [], "usage": call.usage(generation.usage)})
    except Exception as error:
        if not has_begun:
            raise
        # The status line has gone out, so an event is the only way to tell.
        if not isinstance(error, EXPECTED_ERRORS):
            logger.exception("A stream failed")
        yield _frame(as_api_error(error).body())
    yield "data: [DONE]\n\n"


def _frame(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"
