"""Receives request bodies so that large ones take bounded memory, and wait only for each other."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request

from mlxserve.core.units import MIB
from mlxserve.server.errors import ApiError

MAX_BODY_BYTES = 16 * MIB
BODY_TIMEOUT_SECONDS = 120
LARGE_BYTES = MIB
MAX_HELD_BYTES = 256 * MIB
"""Of all large bodies together."""
# How many bodies above each size are worked on at once. asyncio has at least five threads, so some stay free.
_TURNS = {LARGE_BYTES: 1, 32 << 10: 2}

_T = TypeVar("_T")


@dataclass(frozen=True)
class Body:
    data: bytes
    turn: contextlib.AbstractAsyncContextManager[None]

    async def in_thread(self, work: Callable[[bytes], _T]) -> _T:
        async with self.turn:
            return await asyncio.to_thread(work, self.data)


class Intake:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._turns = {size_bytes: asyncio.Semaphore(count) for size_bytes, count in _TURNS.items()}

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[Body]:
        held_bytes = 0

        def hold(size_bytes: int) -> None:
            nonlocal held_bytes
            if size_bytes > LARGE_BYTES:
                self._held_bytes += size_bytes - held_bytes
                held_bytes = size_bytes
                if self._held_bytes > MAX_HELD_BYTES:
                    raise ApiError("Too many large requests are waiting. Try again shortly.", status=503)

        try:
            data = await _receive(request, hold)
            turns = (turn for size_bytes, turn in self._turns.items() if len(data) > size_bytes)
            yield Body(data, next(turns, contextlib.nullcontext()))
        finally:
            self._held_bytes -= held_bytes


async def _receive(request: Request, hold: Callable[[int], None]) -> bytes:
    _check_size(int(request.headers.get("Content-Length", 0)))
    chunks, size_bytes = [], 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                chunks.append(chunk)
                _check_size(size_bytes := size_bytes + len(chunk))
                hold(size_bytes)
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_TIMEOUT_SECONDS} s. Send it again."
        raise ApiError(message, status=408) from None
    return b"".join(chunks)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        message = f"The request body is over {MAX_BODY_BYTES // MIB} MiB. Send less at once."
        raise ApiError(message, code="request_too_large", status=413)
