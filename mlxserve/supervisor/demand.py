"""The requests that are open on one model. They can outlast an engine that unloads."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, RequestFailedError
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.scheduler import Event


@dataclass(frozen=True)
class Ticket:
    id: int
    arrived_at: float
    request: Request | None
    """None for a caller that waits only for the model to load."""
    _inbox: asyncio.Queue[Output | Exception | None] = field(default_factory=asyncio.Queue)

    def put(self, item: Output | Exception | None) -> None:
        self._inbox.put_nowait(item)

    async def next(self) -> Output | None:
        item = await self._inbox.get()
        if isinstance(item, Exception):
            raise item
        return item


class Demand:
    def __init__(self) -> None:
        self._ids = itertools.count()
        self._tickets: dict[int, Ticket] = {}
        self._opened = asyncio.Event()
        self._active_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._tickets)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket.id in self._tickets

    @property
    def oldest_arrival(self) -> float | None:
        return min((ticket.arrived_at for ticket in self._tickets.values()), default=None)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._tickets else time.monotonic() - self._active_at

    async def wait(self) -> None:
        """Until a ticket is open."""
        while not self._tickets:
            self._opened.clear()
            await self._opened.wait()

    @contextlib.contextmanager
    def open(self, request: Request | None, arrived_at: float) -> Iterator[Ticket]:
        ticket = Ticket(next(self._ids), arrived_at, request)
        self._tickets[ticket.id] = ticket
        self._opened.set()
        try:
            yield ticket
        finally:
            self._close(ticket)

    def hand_over(self) -> list[wire.Add]:
        """For an engine that has just loaded: wakes those who waited for that, and gives its work."""
        self._active_at = time.monotonic()
        work = []
        for ticket in sorted(self._tickets.values(), key=lambda ticket: ticket.arrived_at):
            if ticket.request is None:
                ticket.put(None)
            else:
                work.append(wire.Add(ticket.id, ticket.request, ticket.arrived_at))
        return work

    def deliver(self, events: list[Event]) -> None:
        for request_id, event in events:
            if (ticket := self._tickets.get(request_id)) is None:
                continue
            if isinstance(event, Failure):
                ticket.put((EngineUnavailableError if event.can_retry else RequestFailedError)(event.message))
            else:
                ticket.put(event)
            if isinstance(event, Failure) or event.finish_reason:
                self._close(ticket)

    def fail_all(self, reason: str) -> None:
        for ticket in self._tickets.values():
            ticket.put(EngineUnavailableError(reason))
        self._tickets.clear()

    def _close(self, ticket: Ticket) -> None:
        self._tickets.pop(ticket.id, None)
        self._active_at = time.monotonic()
