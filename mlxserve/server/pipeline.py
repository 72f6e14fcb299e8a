"""The course of a request that generates, from its body to its answer."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Protocol, TypeVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.server.events import Event, Generation
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import EventStream, Json, data_frame, until_disconnect
from mlxserve.server.job import Job
from mlxserve.server.job_memory import retained_bytes
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ModelVersion, received
from mlxserve.server.monitoring.record import record_of
from mlxserve.server.workers import LARGE_BYTES
from mlxserve.text.codec import TextCodec

_UNKNOWN_CONTEXT_TOKENS = 1 << 30


class _Prepared(Protocol):
    @property
    def job(self) -> Job: ...


_PreparedT = TypeVar("_PreparedT", bound=_Prepared)


async def prepare_request(
    request: Request, prepare: Callable[[bytes, TextCodec, int], _PreparedT]
) -> tuple[_PreparedT, ModelVersion, Generation]:
    """`prepare` takes the body and the context limit. It runs in a thread, as it templates and tokenises."""
    arrived_at, client = time.time(), record_of(request).client
    async with received(request) as (model, body):
        model.engine.admit(1, client)
        # A stream must begin, and be kept alive, while its model first loads. It is fitted afterwards.
        context_tokens = model.max_model_len or _UNKNOWN_CONTEXT_TOKENS
        if len(body.data) > LARGE_BYTES:  # too long to tokenise in vain
            info = await until_disconnect(request.receive, model.engine.describe(arrived_at))
            context_tokens = info.max_model_len

        def prepared(data: bytes) -> tuple[_PreparedT, int]:
            call = prepare(data, model.codec(), context_tokens)
            return call, retained_bytes(vars(call))

        call, parsed_bytes = await body.in_thread(prepared)
    # The generation raises this to all that the job needs.
    await reservation_of(request).hold("queue", parsed_bytes)
    model.engine.admit(len(call.job.requests), client)
    return call, model, Generation(request, model, call.job, arrived_at, parsed_bytes)


class Writer(Protocol):
    """Builds one reply, and tells of each step in the events of its API. An event's `type` is its name.

    A whole reply is built by the same steps, so it cannot differ from a streamed one.
    """

    def opening(self) -> Iterator[Json]:
        """The events that must come first."""

    def read(self, event: Event) -> Iterator[Json]: ...

    def keep_alive(self) -> Iterator[Json]: ...

    def failure(self, error: ApiError) -> Iterator[Json]: ...

    def whole(self) -> Json: ...


async def write_response(
    request: Request, generation: Generation, writer: Writer, *, stream: bool
) -> Response:
    if not stream:
        return await until_disconnect(request.receive, _whole(generation, writer))
    is_open = False

    def frames(events: Iterable[Json]) -> str:
        nonlocal is_open
        text = "" if is_open else _named_frames(writer.opening())
        is_open = True
        return text + _named_frames(events)

    async def told() -> AsyncGenerator[str, None]:
        async with aclosing(generation.events()) as events:
            async for event in events:
                if text := frames(writer.read(event)):
                    yield text

    return EventStream(
        told(), lambda: frames(writer.keep_alive()), lambda error: frames(writer.failure(error))
    )


async def _whole(generation: Generation, writer: Writer) -> Response:
    async with aclosing(generation.events()) as events:
        async for event in events:
            list(writer.read(event))
    # A model may write a number such as 1e999, which parses to infinity.
    return Response(to_json(writer.whole(), inf_nan_mode="null"), media_type="application/json")


def _named_frames(events: Iterable[Json]) -> str:
    """Each is encoded before the next is made, so an event may hold objects that change later."""
    return "".join(f"event: {event['type']}\n{data_frame(event)}" for event in events)
