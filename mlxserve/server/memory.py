"""Books the memory that requests hold in the front process. They reserve it before they do the work."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.core.memory.front import MARGIN_BYTES, FixedRoom, Need
from mlxserve.core.units import KIB, format_size
from mlxserve.server.http.errors import ApiError
from mlxserve.server.monitoring.record import record_of

# An idle engine reads the ledger once a second, and may then have to unload.
WAIT_SECONDS = 5
_POLL_SECONDS = 0.05
# A request leaves several times its own size free, so that a smaller one finds room beside it.
_SMALLER_FACTOR = 6
_LEFT_TO_OTHER_KEYS_BYTES = MARGIN_BYTES // 4
_LEFT_TO_SMALLER_BYTES = MARGIN_BYTES - _LEFT_TO_OTHER_KEYS_BYTES
# How long a running reply waits for other requests to end, since a refusal would lose its work.
_RUNNING_WAIT_SECONDS = 60
# What a short chat reserves. If it is refused while this many requests have yet to begin, the queue is full.
_ORDINARY_BYTES, _FULL_QUEUE_REQUESTS = 330 * KIB, 16
# How long room is kept for a key that was refused. It is several times the 503's Retry-After.
_KEPT_SECONDS = 15
_SCOPE_KEY = "mlxserve.reservation"


class RequestMemory:
    """The sum of all reservations, and the rules by which requests and keys share the room."""

    def __init__(self, room: FixedRoom, clock: Callable[[], float] = time.monotonic) -> None:
        self.room = room
        self._clock = clock
        self._by_client: Counter[str | None] = Counter()
        self._refused: dict[str, tuple[int, float]] = {}
        """For each key: the size of a request that did not fit, and until when room is kept for it."""
        self._leaving: set[Reservation] = set()
        self._queued: set[Reservation] = set()
        """The requests that hold memory and whose replies have not begun."""
        self._paused: dict[Reservation, int] = {}
        """The running replies that wait for memory, and how much more each needs."""
        self._droppers: list[Callable[[], object]] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        room.drop_caches = self._drop_caches_soon

    @property
    def held_bytes(self) -> int:
        return self.room.held_bytes

    def reserve(self, client: str | None = None) -> "Reservation":
        """Return an empty reservation: a request's, or with no client, one for a cache or a tokenizer."""
        with contextlib.suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()
        return Reservation(self, client)

    def problem(self) -> str | None:
        """Say why an ordinary request cannot be served, if memory is the reason. A full queue is none."""
        room = self.room
        with room.lock:
            margin_bytes = _left_free_bytes(_ORDINARY_BYTES, self.held_bytes)
            size_bytes = room.charged_bytes + _ORDINARY_BYTES + margin_bytes + self._paused_bytes()
        need = Need(size_bytes, room.lasting_bytes, time.time())
        is_refused = size_bytes > room.size_bytes and size_bytes > room.most_bytes(need)
        if is_refused and len(self._queued) < _FULL_QUEUE_REQUESTS:
            return room.problem() or f"Running requests leave no memory for another. {room.holdings()}"
        return room.problem()

    def when_short(self, drop: Callable[[], object]) -> None:
        """Register a function that shrinks a cache. It is called on the event loop when memory is short."""
        self._droppers.append(drop)

    def _drop_caches_soon(self) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the server is stopping
                self._loop.call_soon_threadsafe(self._drop_caches)

    def _drop_caches(self) -> bool:
        """Return whether any cache gave something up."""
        lasting_bytes = self.room.lasting_bytes
        for drop in self._droppers:
            drop()
        return self.room.lasting_bytes < lasting_bytes

    def _leaving_bytes(self, asker: "Reservation") -> int:
        """Return what refused requests are about to give back, so that not all rivals are refused at once."""
        with self.room.lock:
            return sum(each.held_bytes for each in self._leaving if each is not asker)

    def _paused_bytes(self) -> int:
        """Return what newcomers must leave free, so that the replies that wait go first."""
        return MARGIN_BYTES + sum(self._paused.values()) if self._paused else 0

    def _advancing_bytes(self, asker: "Reservation") -> int:
        """Return what the other requests hold that do not wait for memory, and so will end."""
        with self.room.lock:
            waiting_bytes = sum(each.held_bytes for each in {asker, *self._paused})
            return self.held_bytes - self.room.lasting_bytes - waiting_bytes

    def _book(self, client: str | None, more_bytes: int, more_grown_bytes: int) -> None:
        self.room.grown_bytes += more_grown_bytes
        self._by_client[client] += more_bytes
        self.room.held_bytes += more_bytes
        self.room.lasting_bytes = self._by_client[None]

    def _need(
        self, client: str | None, more_bytes: int, after_bytes: int, since: float, running: bool
    ) -> Need:
        """Return the room that is needed if a reservation grows by `more_bytes` to `after_bytes`."""
        room = self.room
        with room.lock:
            client_bytes = self._by_client[client] + more_bytes
            size_bytes = room.charged_bytes + more_bytes + _left_free_bytes(after_bytes, client_bytes)
            if running:
                covered_bytes = max(room.overdraft_bytes - room.grown_bytes, 0)
                size_bytes = size_bytes - covered_bytes if more_bytes > covered_bytes else 0
                return Need(size_bytes, room.lasting_bytes, since)
            size_bytes += self._paused_bytes()
            if client is None:
                return Need(size_bytes, client_bytes, since)
            return Need(size_bytes + self._kept_bytes(client, client_bytes), self.room.lasting_bytes, since)

    def _kept_bytes(self, client: str, client_bytes: int) -> int:
        """Return the room that a key must leave for a refused key that holds less than it does.

        A key with a long queue would otherwise take back all that its own requests free.
        """
        if client_bytes <= _LEFT_TO_OTHER_KEYS_BYTES:
            return 0
        now, held_bytes = self._clock(), self._by_client[client]
        waiting = (
            size_bytes
            for other, (size_bytes, until) in self._refused.items()
            if other != client
            and now < until
            and self._by_client[other] + _LEFT_TO_OTHER_KEYS_BYTES < held_bytes
        )
        return max(waiting, default=0)


def _left_free_bytes(request_bytes: int, client_bytes: int) -> int:
    to_smaller_bytes = min(_SMALLER_FACTOR * request_bytes, _LEFT_TO_SMALLER_BYTES)
    return to_smaller_bytes + min(client_bytes, _LEFT_TO_OTHER_KEYS_BYTES)


class Reservation:
    """The memory of one request or cache, in named parts. Any thread may use it, but for `hold`."""

    def __init__(self, memory: RequestMemory, client: str | None) -> None:
        self._memory, self._room = memory, memory.room
        self._client = client
        self._parts: dict[str, int] = {}
        self._grown: dict[str, int] = {}
        """How much of each part was reserved while the reply ran."""
        self._on_release: list[Callable[[], object]] = []
        self._is_closed = False
        self.held_bytes = 0

    def try_hold(self, name: str, size_bytes: int) -> bool:
        """Set a part to this size if the memory is free now, and return whether it was."""
        if self._set(name, size_bytes):
            return True
        return self._room.claim(self._need(name, size_bytes, time.time())) and self._set(name, size_bytes)

    async def hold(
        self, name: str, size_bytes: int, *, running: bool = False, load_seconds: float | None = None
    ) -> None:
        """Set a part to this size, or raise ApiError: a 503 if it could fit later, and else a 413.

        It waits for engines to make room. Only a `running` reply also waits for other requests to end, and
        only for those that do not wait themselves, so two cannot wait for each other. With `load_seconds`
        the memory is for loading a model: it may take all that engines can spare, and waits that long for
        busy ones.
        """
        if self._set(name, size_bytes, running):
            return
        memory, room, since = self._memory, self._room, time.time()
        clock = asyncio.get_running_loop().time
        wait_seconds = _RUNNING_WAIT_SECONDS if running else WAIT_SECONDS
        deadline = clock() + (wait_seconds if load_seconds is None else load_seconds)

        def needed() -> Need:
            need = self._need(name, size_bytes, since, running)
            return need if load_seconds is None else Need(need.size_bytes, None, since)

        try:
            while not self._set(name, size_bytes, running):
                room.ask(self, need := needed())
                if await asyncio.to_thread(room.claim, need):
                    continue
                need = needed()
                lacking_bytes = need.size_bytes - memory._leaving_bytes(self) - room.most_bytes(need)
                may_help = 0 < lacking_bytes <= room.lasting_bytes and self._is_own_shortage(need)
                if may_help and memory._drop_caches():
                    continue
                may_wait = load_seconds is not None and need.size_bytes <= room.most_bytes_ever(need)
                if running and 0 < lacking_bytes <= memory._advancing_bytes(self):
                    may_wait = True
                    with room.lock:
                        memory._paused[self] = size_bytes - self._parts.get(name, 0)
                if (lacking_bytes > 0 and not may_wait) or clock() > deadline:
                    after_bytes = self.held_bytes - self._parts.get(name, 0) + size_bytes
                    raise self._refusal(after_bytes, need, room.overdraft_bytes if running else 0)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            room.ask(self, None)
            with room.lock:
                memory._paused.pop(self, None)

    def on_release(self, callback: Callable[[], object]) -> None:
        """Have `callback` called once, at the next release."""
        self._on_release.append(callback)

    def release(self) -> None:
        """Give back every part. A request's reservation then ignores work that is still winding down."""
        with self._room.lock:
            self._memory._book(self._client, -self.held_bytes, -sum(self._grown.values()))
            self._memory._leaving.discard(self)
            self._memory._queued.discard(self)
            self._parts.clear()
            self._grown.clear()
            self.held_bytes, self._is_closed = 0, self._client is not None
            callbacks, self._on_release = self._on_release, []
        for callback in callbacks:
            callback()

    def _need(self, name: str, size_bytes: int, since: float = 0, running: bool = False) -> Need:
        more_bytes = size_bytes - self._parts.get(name, 0)
        return self._memory._need(self._client, more_bytes, self.held_bytes + more_bytes, since, running)

    def _set(self, name: str, size_bytes: int, running: bool = False) -> bool:
        """Set a part if it fits the room that the front has already."""
        room = self._room
        with room.lock:
            if self._is_closed:
                return True
            more_bytes = size_bytes - self._parts.get(name, 0)
            if more_bytes > 0 and self._need(name, size_bytes, running=running).size_bytes > room.size_bytes:
                return False
            grown_bytes = self._grown.get(name, 0)
            if running or grown_bytes:
                self._grown[name] = max(grown_bytes + (more_bytes if running else min(more_bytes, 0)), 0)
            self._memory._book(self._client, more_bytes, self._grown.get(name, 0) - grown_bytes)
            if self._grown or self._client is None:
                self._memory._queued.discard(self)
            else:
                self._memory._queued.add(self)
            if more_bytes > 0:
                self._memory._leaving.discard(self)
            self._parts[name] = size_bytes
            self.held_bytes += more_bytes
            return True

    def _is_own_shortage(self, need: Need) -> bool:
        """Return whether a shortage is this one's own, since no cache is dropped for mere load."""
        others_bytes = self._room.held_bytes - self._room.lasting_bytes - self.held_bytes
        return need.lasting_bytes is None or (self._client is not None and others_bytes <= MARGIN_BYTES)

    def _refusal(self, after_bytes: int, need: Need, overdraft_bytes: int) -> ApiError:
        room, memory = self._room, self._memory
        needs = (
            f"This {'model' if need.lasting_bytes is None else 'request'} needs {format_size(after_bytes)}"
        )
        most_bytes = room.most_bytes_ever(Need(0, 0, need.since)) - MARGIN_BYTES + overdraft_bytes
        alone_bytes = after_bytes + _left_free_bytes(after_bytes, after_bytes)
        if self._client is not None and alone_bytes > most_bytes + MARGIN_BYTES:
            message = (
                f"{needs} of memory, and the most that one can have here is "
                f"{format_size(max(most_bytes, 0))}. {room.holdings()}"
            )
            return ApiError(message, code="request_too_large", status=413)
        if self._client is not None:
            with room.lock:
                memory._leaving.add(self)
                memory._refused[self._client] = (after_bytes, memory._clock() + _KEPT_SECONDS)
        message = f"{needs} of memory, which is in use. {room.holdings()} Try again shortly."
        return ApiError(message, code="out_of_memory", status=503)


def reservation_of(request: Request) -> Reservation:
    """Return the request's reservation, which is released when its response ends."""
    held: list[Reservation] = request.scope[_SCOPE_KEY]
    if not held:
        held.append(request.app.state.request_memory.reserve(record_of(request).cache_scope))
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
