"""Takes a request that generates text from its body to its response, in the same way for every API.

An API supplies three things: a parser that turns a body into a `Job`, a `Writer` that turns the job's tokens
into its own format, and an `Api` that lists its routes. app.py serves each `Api` in its `APIS`.
"""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol, TypeVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route

from mlxserve.server.events import Generation, TokenEvent
from mlxserve.server.http.body_limits import Body
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import (
    SSE_MEDIA_TYPE,
    Frames,
    FrameStream,
    Json,
    data_frame,
    until_disconnect,
)
from mlxserve.server.job import Job, require_generating
from mlxserve.server.job_memory import retained_bytes
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ServedModel
from mlxserve.server.monitoring.record import record_of
from mlxserve.server.registry import addressed, present_version
from mlxserve.server.workers import LARGE_BYTES
from mlxserve.text.codec import TextCodec

_UNKNOWN_CONTEXT_TOKENS = 1 << 30


@dataclass(frozen=True)
class Api:
    """A group of routes, and the body with which their clients expect to be told of an error."""

    routes: Sequence[Route]
    error_body: Callable[[ApiError], Json]
    prefix: str | None = None
    """Unknown paths below this one get this API's error body too."""
    header: str | None = None
    """Only this API's clients send this header, so it selects the error body on any path."""

    def owns_path(self, request: Request) -> bool:
        if self.prefix and request.scope["path"].startswith(f"{self.prefix}/"):
            return True
        return any(route.matches(request.scope)[0] != Match.NONE for route in self.routes)


def error_body(apis: Sequence[Api], request: Request, error: ApiError) -> Json:
    """Return the error as the API that was called writes it, or else as the first API does.

    Middleware refuses a request before it is routed, so this cannot ask which route was taken.
    """
    by_header = (api for api in apis if api.header and api.header in request.headers)
    by_path = (api for api in apis if api.owns_path(request))
    return next(itertools.chain(by_header, by_path), apis[0]).error_body(error)


class ParsedRequest(Protocol):
    """A checked request. Its attributes count against the memory budget, so it keeps little of the body."""

    @property
    def job(self) -> Job: ...

    @property
    def stream(self) -> bool:
        """Whether the reply is streamed. Its job may say otherwise, so that tool calls arrive only whole."""


class Writer(Protocol):
    """Writes one reply in the format of its API, and decides every byte of it.

    A streamed reply calls `frames` for each token, and then `ending` or `failure`. Any other calls `add` for
    each token, and then `whole`.
    """

    media_type: str
    """The Content-Type of a streamed reply."""

    def frames(self, event: TokenEvent) -> Frames:
        """Return what to send for a token, which may be the empty string."""

    def keep_alive(self) -> str:
        """Return what to send when nothing has been sent for a while, even before the first token."""

    def ending(self) -> str:
        """Return what follows the frames of the last token."""

    def failure(self, error: ApiError) -> str:
        """Return what ends a stream that fails after it has begun. An earlier error gets `Api.error_body`."""

    def add(self, event: TokenEvent) -> None:
        """Keep a token for `whole`, within the few bytes that job_memory.py reserves for it."""

    def whole(self) -> Response:
        """Return the reply that is not streamed."""


_ParsedT = TypeVar("_ParsedT", bound=ParsedRequest)


async def respond(
    request: Request,
    parse: Callable[[bytes, TextCodec, int], _ParsedT],
    new_writer: Callable[[_ParsedT, Generation], Writer],
) -> Response:
    """Parse a request, run it on its model's engine, and write the reply.

    `parse` takes the body, the model's codec and its context limit. It runs in a thread, because it renders
    the template and tokenises.
    """
    arrived_at = time.time()
    async with addressed(request) as (model, body):
        parsed, generation = await prepare(request, model, body, parse, arrived_at)
    return await write_reply(request, parsed.stream, generation, new_writer(parsed, generation))


async def write_reply(
    request: Request, is_streamed: bool, generation: Generation, writer: Writer
) -> Response:
    if is_streamed:
        return FrameStream(writer.media_type, _frames(generation, writer), writer.keep_alive, writer.failure)
    return await until_disconnect(request.receive, _whole(generation, writer))


async def prepare(
    request: Request,
    served: ServedModel,
    body: Body,
    parse: Callable[[bytes, TextCodec, int], _ParsedT],
    arrived_at: float,
) -> tuple[_ParsedT, Generation]:
    """Do the part of `respond` that needs the body, for a route that has first looked at it itself."""
    model, client = await present_version(request, served), record_of(request).client
    require_generating(model.codec())
    model.engine.admit(1, client)
    # A stream must begin, and be kept alive, while its model first loads. It is fitted afterwards.
    context_tokens = model.max_model_len or _UNKNOWN_CONTEXT_TOKENS
    if len(body.data) > LARGE_BYTES:  # too long to tokenise in vain
        info = await until_disconnect(request.receive, model.engine.describe(arrived_at))
        context_tokens = info.max_model_len

    def parse_and_measure(data: bytes) -> tuple[_ParsedT, int]:
        parsed = parse(data, model.codec(), context_tokens)
        return parsed, retained_bytes(vars(parsed))

    parsed, parsed_bytes = await body.in_thread(parse_and_measure)
    await body.release()
    # The generation raises this to all that the job needs.
    await reservation_of(request).hold("queue", parsed_bytes)
    model.engine.admit(len(parsed.job.requests), client)
    return parsed, Generation(request, model, parsed.job, arrived_at, parsed_bytes)


async def _frames(generation: Generation, writer: Writer) -> AsyncGenerator[Frames, None]:
    async with aclosing(generation.events()) as events:
        async for event in events:
            if frames := writer.frames(event):
                yield frames
    if ending := writer.ending():
        yield ending


async def _whole(generation: Generation, writer: Writer) -> Response:
    async with aclosing(generation.events()) as events:
        async for event in events:
            writer.add(event)
    return writer.whole()


class NamedEventWriter(ABC):
    """A base for the writers whose streams are server-sent events, each named by its `type`.

    A whole reply is built by the same steps as the events, so it cannot differ from a streamed one.
    """

    media_type = SSE_MEDIA_TYPE
    _has_opened = False

    @abstractmethod
    def opening_events(self) -> Iterator[Json]:
        """Yield the events that must come before any other."""

    @abstractmethod
    def token_events(self, event: TokenEvent) -> Iterator[Json]:
        """Add a token to the reply, and yield the events that tell of it. The last token ends the stream."""

    @abstractmethod
    def keep_alive_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def failure_events(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def reply(self) -> Json:
        """Return the reply as far as it has been built."""

    def frames(self, event: TokenEvent) -> str:
        return self._framed(self.token_events(event))

    def keep_alive(self) -> str:
        return self._framed(self.keep_alive_events())

    def ending(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return self._framed(self.failure_events(error))

    def add(self, event: TokenEvent) -> None:
        list(self.token_events(event))

    def whole(self) -> Response:
        # A model may write a number such as 1e999, which parses to infinity.
        return Response(to_json(self.reply(), inf_nan_mode="null"), media_type="application/json")

    def _framed(self, events: Iterable[Json]) -> str:
        """Encode each event before the next is made, since it may hold objects that change later."""
        if not self._has_opened:
            self._has_opened, events = True, itertools.chain(self.opening_events(), events)
        return "".join(f"event: {event['type']}\n{data_frame(event)}" for event in events)
