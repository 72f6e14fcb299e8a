"""Receives request bodies, and prepares them in threads, within the memory budget."""

import asyncio
import contextlib
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from starlette.requests import Request

from mlxserve.core.units import MIB
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import until_disconnect
from mlxserve.server.memory import reservation_of
from mlxserve.server.parsing.body import JsonSize, RequestFields, model_named_in, parse_body
from mlxserve.server.workers import SMALL_BYTES, add_size, run_in_thread
from mlxserve.text import cancellation

MAX_BODY_BYTES = 64 * MIB
BODY_TIMEOUT_SECONDS = 120
_BODY = "body"
# What preparing any request takes, or gzip for its window and buffers.
_FIXED_BYTES = cancellation.UNASKED_BYTES + (64 << 10)
_QUOTED_ENCODING_CHARS = 40

_T = TypeVar("_T")


class Addressed(RequestFields):
    """The field of any request that names its model."""

    model: str | None = None


class Body:
    """A request's JSON text. It is all that the request holds while it waits for a thread."""

    def __init__(self, request: Request, data: bytes, size: JsonSize) -> None:
        self._request = request
        self.data = data
        self._size = size
        self._model_name: str | None = None

    async def in_thread(self, work: Callable[[bytes], _T]) -> _T:
        """Return what `work` makes of the body, unless the client leaves. It may be begun more than once."""
        return await self._run(work, _FIXED_BYTES + self._size.memory_bytes)

    async def model_name(self) -> str | None:
        """Return the name in the body's `model`, or None if it is absent or empty."""
        self._model_name = self._model_name or await self._read_model_name()
        return self._model_name

    async def _read_model_name(self) -> str | None:
        if self._size.work_bytes <= SMALL_BYTES:
            name = model_named_in(self.data)
        else:
            name = await self._run(model_named_in, 0)
        if name is None:  # only the parser can tell a missing name from a faulty body
            name = await self.in_thread(lambda data: parse_body(data, Addressed).model)
        return name or None

    async def release(self) -> None:
        """Free its bytes and their reservation."""
        self.data = b""
        await reservation_of(self._request).hold(_BODY, 0)

    async def _run(self, work: Callable[[bytes], _T], memory_bytes: int) -> _T:
        running = run_in_thread(
            self._request, self._size.work_bytes, lambda: work(self.data), memory_bytes=memory_bytes
        )
        return await until_disconnect(self._request.receive, running)


@contextlib.asynccontextmanager
async def read_body(request: Request) -> AsyncIterator[Body]:
    """Yield a request's body. Its bytes and their reservation are freed when the block ends."""
    body = await _read(request)
    try:
        yield body
    finally:
        await body.release()


async def _read(request: Request) -> Body:
    is_gzip = _is_gzip(request)
    data, size = await _receive(request)
    if is_gzip:
        undoing = run_in_thread(request, len(data), lambda: _decompressed(data), memory_bytes=_FIXED_BYTES)
        data, size = await until_disconnect(request.receive, undoing)
        await reservation_of(request).hold(_BODY, len(data))
    size.check()
    return Body(request, data, size)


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


def _decompressed(data: bytes) -> tuple[bytes, JsonSize]:
    text, size = io.BytesIO(), JsonSize()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while file.peek(1):
                piece_bytes = min(size.text_bytes + SMALL_BYTES, MAX_BODY_BYTES + 1 - size.text_bytes)
                # A piece is held twice, and undoing gzip is far quicker than preparing.
                add_size(piece_bytes // 16)
                cancellation.reserve(2 * piece_bytes)
                size = size.plus(piece := file.read(piece_bytes))
                _check_size(size.text_bytes)
                text.write(piece)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        message = f"The request body is not valid gzip: {error}. Compress it, or leave out Content-Encoding."
        raise ApiError(message) from None
    return text.getvalue(), size


async def _receive(request: Request) -> tuple[bytes, JsonSize]:
    """Reserve memory as the bytes arrive, so that a length that is only stated takes none from others."""
    _check_size(int(request.headers.get("Content-Length", 0)))
    size = JsonSize()
    try:
        with io.BytesIO() as text:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    size = size.plus(chunk)
                    _check_size(size.text_bytes)
                    await reservation_of(request).hold(_BODY, size.text_bytes)
                    text.write(chunk)
            return text.getvalue(), size
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_TIMEOUT_SECONDS} s. Send it again."
        raise ApiError(message, status=408) from None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        message = f"The request body is over {MAX_BODY_BYTES // MIB} MiB. Send less at once."
        raise ApiError(message, code="request_too_large", status=413)
