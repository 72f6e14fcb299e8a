"""The memory that requests hold in the front process, which they reserve before they do the work."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.core.units import MIB, format_size
from mlxserve.server.errors import ApiError
from mlxserve.server.record import record_of

# An idle engine reads the ledger once a second, and may then have to unload.
WAIT_SECONDS = 5
_POLL_SECONDS = 0.05
# A request leaves several times its own size free, so that a smaller one finds room beside it.
_SMALLER_FACTOR = 6
_LEFT_TO_SMALLER_BYTES = 6 * MIB
_LEFT_TO_OTHER_KEYS_BYTES = 2 * MIB
# How long room is kept for a key that was refused. It is several times the 503's Retry-After.
_KEPT_SECONDS = 15
_SCOPE_KEY = "mlxserve.reservation"


class Room(Protocol):
    """The part of the budget from which reservations come. Each size is that of all of them together."""

    def take(self, size_bytes: int) -> bool:
        """Return whether there is room for this much, and claim it if it is free."""

    def ask(self, size_bytes: int) -> bool:
        """Ask the engines to make room for this much. Return False if they cannot."""

    def most_bytes(self) -> int:
        """Return the room that there would be if no request were running."""

    def holdings(self) -> str:
        """Say who set the limit and who holds what."""


class RequestMemory:
    """The sum of all reservations, and the rules by which requests and keys share the room."""

    def __init__(self, room: Room, clock: Callable[[], float] = time.monotonic) -> None:
        self._room = room
        self._clock = clock
        self._lock = threading.RLock()
        self._by_client: Counter[str | None] = Counter()
        self._refused: dict[str, tuple[int, float]] = {}
        self._releases: list[Callable[[], object]] = []

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return self._by_client.total()

    def reserve(self) -> "Reservation":
        """Return an empty reservation for something that outlives a request, such as a cache."""
        return Reservation(self, None)

    def when_short(self, release: Callable[[], object]) -> None:
        """Register a function that drops a cache. It is called on the event loop when memory is short."""
        self._releases.append(release)

    def _try_change(self, client: str | None, before_bytes: int, after_bytes: int) -> bool:
        with self._lock:
            if after_bytes > before_bytes and not self._room.take(
                self._needed_bytes(client, before_bytes, after_bytes)
            ):
                return False
            self._by_client[client] += after_bytes - before_bytes
            return True

    def _needed_bytes(self, client: str | None, before_bytes: int, after_bytes: int) -> int:
        more_bytes = after_bytes - before_bytes
        return (
            self.held_bytes + more_bytes + _left_free_bytes(after_bytes, self._by_client[client] + more_bytes)
        )


def _left_free_bytes(request_bytes: int, client_bytes: int) -> int:
    return min(_SMALLER_FACTOR * request_bytes, _LEFT_TO_SMALLER_BYTES) + min(
        client_bytes, _LEFT_TO_OTHER_KEYS_BYTES
    )


class Reservation:
    """The memory of one request or cache, in named parts. Any thread may use it, but for `hold`."""

    def __init__(self, memory: RequestMemory, client: str | None) -> None:
        self._memory = memory
        self._client = client
        self._parts: dict[str, int] = {}

    @property
    def held_bytes(self) -> int:
        return sum(self._parts.values())

    def try_hold(self, name: str, size_bytes: int) -> bool:
        """Set a part to this size if there is room now, and return whether there was."""
        with self._memory._lock:
            after_bytes = self.held_bytes - self._parts.get(name, 0) + size_bytes
            if not self._memory._try_change(self._client, self.held_bytes, after_bytes):
                return False
            self._parts[name] = size_bytes
            return True

    async def hold(self, name: str, size_bytes: int) -> None:
        """Set a part to this size, or raise ApiError: a 503 if it could fit later, and else a 413."""
        memory = self._memory
        deadline = memory._clock() + WAIT_SECONDS
        while not self.try_hold(name, size_bytes):
            after_bytes = self.held_bytes - self._parts.get(name, 0) + size_bytes
            needs = f"This request needs {format_size(after_bytes)} of memory."
            if after_bytes + _left_free_bytes(after_bytes, after_bytes) > memory._room.most_bytes():
                raise ApiError(f"{needs} {memory._room.holdings()}", code="request_too_large", status=413)
            needed_bytes = memory._needed_bytes(self._client, self.held_bytes, after_bytes)
            if memory._clock() > deadline or not memory._room.ask(needed_bytes):
                raise ApiError(f"{needs} {memory._room.holdings()}", code="out_of_memory", status=503)
            await asyncio.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """Give back every part."""
        with self._memory._lock:
            self._memory._try_change(self._client, self.held_bytes, 0)
            self._parts.clear()


def reservation_of(request: Request) -> Reservation:
    """Return the request's reservation, which is released when its response ends."""
    held: list[Reservation] = request.scope[_SCOPE_KEY]
    if not held:
        held.append(Reservation(request.app.state.request_memory, record_of(request).cache_scope))
    return held[0]


class ReleaseReservations:
    """Middleware that releases a request's reservation once the response is sent or the client has left."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Reservation] = []
        scope[_SCOPE_KEY] = held
        try:
            await self._app(scope, receive, send)
        finally:
            for reservation in held:
                reservation.release()


class FixedRoom:
    """Room of a constant size."""

    def __init__(self, size_bytes: int = 1 << 40) -> None:
        self.size_bytes = size_bytes

    def take(self, size_bytes: int) -> bool:
        return size_bytes <= self.size_bytes

    def ask(self, size_bytes: int) -> bool:
        return False

    def most_bytes(self) -> int:
        return self.size_bytes

    def holdings(self) -> str:
        return f"--memory-limit leaves requests {format_size(self.size_bytes)}."
