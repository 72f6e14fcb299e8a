"""Answers that stop their work the moment the client leaves."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from mlxserve.server.errors import EXPECTED_ERRORS, ApiError, as_api_error

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0
"""Well under the 60 s after which proxies commonly give up, and the 300 s of the coding agents."""

Json = dict[str, Any]
_T = TypeVar("_T")
# ASCII only, because some clients split a stream at U+2028 and U+0085 as they do at a newline.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def data_frame(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, _T]) -> _T:
    """The result of `work`, unless the client leaves first. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await _race(work, watch())


async def _race(work: Coroutine[Any, Any, _T], companion: Coroutine[Any, Any, None]) -> _T:
    """The result of `work`, unless `companion`, which never returns, raises first. Neither outlives this."""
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


class EventStream(StreamingResponse):
    """Server-sent events, with a keep-alive whenever they fall silent.

    The headers wait for the first frame or keep-alive, so that an early error gets its own status.
    Starlette's own response leaves closing the generator to the garbage collector, and under ASGI 2.4
    notices a lost client only at the next write.
    """

    def __init__(
        self,
        frames: AsyncGenerator[str, None],
        keep_alive: Callable[[], str],
        failure: Callable[[ApiError], str],
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(frames, headers=headers, media_type="text/event-stream")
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
            await _race(self._send_frames(send), self._break_silences(send))
        except Exception as error:
            if not self._has_begun:
                raise
            # The status line has gone out, so an event is the only way to tell.
            if not isinstance(error, EXPECTED_ERRORS):
                logger.exception("A stream failed")
            ending = self._failure(as_api_error(error))
        await self._write(send, ending, more=False)

    async def _send_frames(self, send: Send) -> None:
        async with aclosing(self._frames):
            async for frame in self._frames:
                await self._write(send, frame)

    async def _break_silences(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._written_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._writing.locked():  # the client is slow to read, so it is not the one who waits
                self._written_at = time.monotonic()
            elif time.monotonic() >= self._written_at + KEEP_ALIVE_SECONDS:
                await self._write(send, self._keep_alive())

    async def _write(self, send: Send, text: str, more: bool = True) -> None:
        async with self._writing:
            if not self._has_begun:
                self._has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            self._written_at = time.monotonic()
