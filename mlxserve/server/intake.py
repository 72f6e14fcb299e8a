"""Receives request bodies so that large ones take bounded memory, and wait only for each other."""

import asyncio
import contextlib
import gzip
import io
import zlib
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

_QUOTED_ENCODING_CHARS = 40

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

        is_gzip = _is_gzip(request)
        try:
            body = self._body(await _receive(request, hold))
            if is_gzip:
                body = self._body(await body.in_thread(_decompressed))
                hold(len(body.data))
            yield body
        finally:
            self._held_bytes -= held_bytes

    def _body(self, data: bytes) -> Body:
        turns = (turn for size_bytes, turn in self._turns.items() if len(data) > size_bytes)
        return Body(data, next(turns, contextlib.nullcontext()))


def _is_gzip(request: Request) -> bool:
    """Return whether the body is compressed with gzip, and refuse any other encoding."""
    encoding = ", ".join(request.headers.getlist("Content-Encoding")).lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        message = (
            f"This server does not read the Content-Encoding {encoding[:_QUOTED_ENCODING_CHARS]!r}. "
            "Send the body uncompressed, or with gzip."
        )
        raise ApiError(message, code="unsupported_encoding", status=415)
    return encoding.endswith("gzip")


def _decompressed(data: bytes) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            data = file.read(MAX_BODY_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        message = f"The request body is not valid gzip: {error}. Compress it, or leave out Content-Encoding."
        raise ApiError(message) from None
    _check_size(len(data))
    return data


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
