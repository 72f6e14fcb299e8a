"""Answers that stop their work the moment the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

_T = TypeVar("_T")


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, _T]) -> _T:
    """The result of `work`, unless the client leaves first. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    worker, watcher = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([worker, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        worker.cancel()
        watcher.cancel()
        await asyncio.wait([worker, watcher])
    if worker.cancelled():
        raise ClientDisconnect
    return worker.result()


class EventStream(StreamingResponse):
    """Server-sent events. The headers wait for the first, so that an error before it gets its own status.

    Starlette's own response leaves closing the generator to the garbage collector, and under ASGI 2.4
    notices a lost client only at the next write, which for a queued request may be minutes away.
    """

    def __init__(self, frames: AsyncGenerator[str, None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(frames, headers=headers, media_type="text/event-stream")
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._frames):
            first = await until_disconnect(receive, anext(self._frames))
            with suppress(ClientDisconnect, OSError):
                await until_disconnect(receive, self._send_from(first, send))

    async def _send_from(self, first: str, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        frame: str | None = first
        while frame is not None:
            await send({"type": "http.response.body", "body": frame.encode(), "more_body": True})
            frame = await anext(self._frames, None)
        await send({"type": "http.response.body", "body": b""})
