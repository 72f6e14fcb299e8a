"""Sends responses as streams or in pieces, and stops their work the moment the client leaves."""

import asyncio
import itertools
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from mlxserve.server.http.errors import EXPECTED_ERRORS, ApiError, as_api_error
from mlxserve.server.monitoring.record import note_failure

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0
"""Well under the 60 s after which proxies commonly give up, and the 300 s of the coding agents."""

SSE_MEDIA_TYPE = "text/event-stream"
NDJSON_MEDIA_TYPE = "application/x-ndjson"

_PIECE_BYTES = 1 << 16
_ROWS_AT_ONCE = 16

Json = dict[str, Any]
Frames = str | Iterator[str]
"""Whole frames of a stream, or the pieces of one that is too long to encode at once."""
_T = TypeVar("_T")
# ASCII only, because some clients split a stream at U+2028 and U+0085 as they do at a newline.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def data_frame(data: Json) -> str:
    """Return a server-sent event that has no name."""
    return f"data: {_encode(data)}\n\n"


def json_line(data: Json) -> str:
    return f"{_encode(data)}\n"


@dataclass(frozen=True, slots=True)
class LazyArray:
    """A long JSON array of small values, which are made only as they are written."""

    values: Iterable[Any]


def _fragments(value: Any, encode: Callable[[Any], bytes]) -> Iterator[bytes]:
    """Yield the JSON of a value in which `LazyArray`, or an iterator of large values, stand for arrays."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            yield b"," * bool(index) + encode(key) + b":"
            yield from _fragments(member, encode)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, member in enumerate(value):
            yield b"," * bool(index)
            yield from _fragments(member, encode)
        yield b"]"
    elif isinstance(value, LazyArray):
        rows, comma = iter(value.values), b""
        yield b"["
        while encoded := encode(list(itertools.islice(rows, _ROWS_AT_ONCE)))[1:-1]:
            yield comma + encoded
            comma = b","
        yield b"]"
    else:
        yield encode(value)


def _next_piece(fragments: Iterator[bytes]) -> bytes:
    """Return `_PIECE_BYTES` or more, unless the fragments end first."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment
        if len(piece) >= _PIECE_BYTES:
            break
    return bytes(piece)


def data_frame_pieces(data: Json) -> Iterator[str]:
    """Yield a long `data_frame` piece by piece."""
    return _pieces(b"data: ", data, b"\n\n")


def json_line_pieces(data: Json) -> Iterator[str]:
    return _pieces(b"", data, b"\n")


def _pieces(before: bytes, data: Json, after: bytes) -> Iterator[str]:
    fragments = itertools.chain([before], _fragments(data, lambda value: _encode(value).encode()), [after])
    while piece := _next_piece(fragments):
        yield piece.decode()


def json_response(data: Json) -> Response:
    """Return a response that is encoded as the client reads it, so that no whole copy of it exists.

    The status goes out first, so all that can fail must have been done by now.
    """
    fragments = _fragments(data, to_json)
    piece = _next_piece(fragments)
    if len(piece) < _PIECE_BYTES:
        return Response(piece, media_type="application/json")
    return _LongJson(itertools.chain([piece], iter(lambda: _next_piece(fragments), b"")))


def bytes_response(data: bytes) -> Response:
    """Return a response of JSON text, sent in pieces so that the connection keeps no copy of it."""
    if len(data) < _PIECE_BYTES:
        return Response(data, media_type="application/json")
    return _LongJson(data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


class _LongJson(StreamingResponse):
    """Sends pieces of JSON, and stops making them once the client has left."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        async def paced() -> AsyncGenerator[bytes, None]:
            for piece in pieces:
                yield piece
                await asyncio.sleep(0)

        self._pieces = paced()
        super().__init__(self._pieces, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect, OSError):
            async with aclosing(self._pieces):
                await until_disconnect(receive, self.stream_response(send))


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, _T]) -> _T:
    """Return the result of `work`, unless the client leaves first. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await _race(work, watch())


async def _race(work: Coroutine[Any, Any, _T], companion: Coroutine[Any, Any, None]) -> _T:
    """Return the result of `work`, unless the endless `companion` raises first. Neither outlives this."""
    worker, other = asyncio.create_task(work), asyncio.create_task(companion)
    try:
        await asyncio.wait([worker, other], return_when=asyncio.FIRST_COMPLETED)
    finally:
        worker.cancel()
        other.cancel()
        await asyncio.wait([worker, other])
        error = None if other.cancelled() else other.exception()
    if error and worker.cancelled():
        raise error
    return worker.result()


class FrameStream(StreamingResponse):
    """Sends frames of any format as they come, with a keep-alive whenever none has come for a while.

    The headers wait for the first frame or keep-alive, so that an early error gets its own status.
    Starlette's own response leaves closing the generator to the garbage collector, and under ASGI 2.4
    notices a lost client only at the next write.
    """

    def __init__(
        self,
        media_type: str,
        frames: AsyncGenerator[Frames, None],
        keep_alive: Callable[[], str],
        failure: Callable[[ApiError], str],
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__((), headers=headers, media_type=media_type)
        self._frames = frames
        self._keep_alive = keep_alive
        self._failure = failure
        self._has_begun = False
        self._written_at = time.monotonic()
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_disconnect(receive, self._stream(send))
        except (ClientDisconnect, OSError):
            if not self._has_begun:
                raise

    async def _stream(self, send: Send) -> None:
        ending = ""
        try:
            await _race(self._send_frames(send), self._send_keep_alives(send))
        except Exception as error:
            if not self._has_begun:
                raise
            # The status line has gone out, so a frame is the only way to tell.
            if not isinstance(error, EXPECTED_ERRORS):
                logger.exception("A stream failed")
            failure = as_api_error(error)
            note_failure(failure.status, failure.code)
            ending = self._failure(failure)
        await self._write(send, ending, more=False)

    async def _send_frames(self, send: Send) -> None:
        async with aclosing(self._frames):
            async for frames in self._frames:
                await self._write(send, frames)

    async def _send_keep_alives(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._written_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._writing.locked():  # the client is slow to read, so it is not the one who waits
                self._written_at = time.monotonic()
            elif time.monotonic() >= self._written_at + KEEP_ALIVE_SECONDS:
                await self._write(send, self._keep_alive())

    async def _write(self, send: Send, frames: Frames, more: bool = True) -> None:
        """Send frames under the lock, so that no keep-alive falls between the pieces of one."""
        async with self._writing:
            if not self._has_begun:
                self._has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if isinstance(frames, str):
                await send({"type": "http.response.body", "body": frames.encode(), "more_body": more})
            else:
                for piece in frames:
                    await send({"type": "http.response.body", "body": piece.encode(), "more_body": True})
                    await asyncio.sleep(0)  # other requests run in between
            self._written_at = time.monotonic()
