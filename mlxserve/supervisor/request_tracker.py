"""The requests that are open on one model. They outlast an engine that unloads or dies.

A request can be taken from the engine and sent again with the tokens that it has so far. That carries it over
a restart, lets a suspect run alone, and holds back one whose client does not read.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.scheduler.scheduler import EngineEvent
from mlxserve.supervisor.quarantine import Culprits, Suspects
from mlxserve.supervisor.request_state import MAX_UNREAD_TOKENS, RequestState

_MAX_UNEXPLAINED_CRASHES = 4


def _now() -> float:
    """Returns the event loop's time, which in a server stands still while the process is suspended."""
    return asyncio.get_running_loop().time()


class RequestTracker:
    def __init__(self) -> None:
        self._ids = itertools.count()
        self._tickets: dict[RequestState, None] = {}  # an ordered set
        self._open_by_client: Counter[str] = Counter()
        self._sent: dict[int, RequestState] = {}
        self._stepping: list[RequestState] = []
        self._suspects = Suspects()
        self._culprits = Culprits()
        self._send: Callable[[wire.ToEngine], None] | None = None
        self._last_sent: Request | None = None
        self._max_model_len = 0
        self._opened = asyncio.Event()
        self._active_at = 0.0

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def sent(self) -> int:
        """How many the engine has."""
        return len(self._sent)

    @property
    def oldest_arrival(self) -> float | None:
        return min((ticket.arrived_at for ticket in self._tickets), default=None)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._tickets else _now() - self._active_at

    def check_room(self, client: str, sequences: int, most: int) -> None:
        """Refuses them if the queue is full, unless the client would hold at most an even share of it."""
        own = self._open_by_client[client]
        share = most // (len(self._open_by_client) + (not own))
        if len(self) + sequences > most and own + sequences > share:
            raise EngineUnavailableError(
                f"The queue is full, with {len(self)} sequences, of which this client has {own}. "
                "Try again shortly."
            )

    async def wait(self) -> None:
        """Until a ticket is open."""
        while not self._tickets:
            self._opened.clear()
            await self._opened.wait()

    @contextlib.contextmanager
    def open(self, request: Request | None, arrived_at: float) -> Iterator[RequestState]:
        if request:
            self._culprits.check(request)
        ticket = RequestState(request, arrived_at)
        self._tickets[ticket] = None
        if request:
            self._open_by_client[request.origin.client] += 1
        self._opened.set()
        self._offer(ticket)
        try:
            yield ticket
        finally:
            self._close(ticket)

    async def next(self, ticket: RequestState) -> Output | None:
        if ticket.paused_at is not None and ticket.unread <= MAX_UNREAD_TOKENS // 2:
            ticket.paused_at = None
            self._offer(ticket)
        return await ticket.next()

    def attach(self, send: Callable[[wire.ToEngine], None], max_model_len: int) -> None:
        """For an engine that has just loaded: wakes those who waited for that, and gives it its work."""
        self._send, self._max_model_len, self._active_at = send, max_model_len, _now()
        for ticket in list(self._tickets):
            if ticket.request is None:
                ticket.put(None)
        self._offer_all()

    def detach(self) -> None:
        self._send, self._last_sent, self._stepping = None, None, []
        for ticket in list(self._sent.values()):
            self._withdraw(ticket)

    def forget(self, keys: frozenset[bytes]) -> None:
        """Tells the engine, if there is one. The next one starts with an empty pool anyway."""
        if self._send:
            self._send(wire.Forget(keys))

    def note_stepping(self, request_ids: frozenset[int]) -> None:
        self._stepping = [self._sent[each] for each in sorted(request_ids) if each in self._sent]

    def blame(self, cause: str) -> bool:
        """In place of `detach`, after a death that a request may have caused. True if that one is found."""
        stepping = [each for each in self._stepping if each in self._tickets and each.paused_at is None]
        culprit = self._suspects.accuse(stepping, dict.fromkeys([*stepping, *self._sent.values()]))
        self.detach()
        if culprit and culprit.request:
            message = (
                f"This request stopped the engine twice ({cause}), so it is refused. Change or shorten it."
            )
            self._culprits.add(culprit.request, message)
            self._fail(culprit, RequestFailedError(message))
            self._suspects.pardon(self._tickets)
        for ticket in [each for each in self._tickets if each.crashes >= _MAX_UNEXPLAINED_CRASHES]:
            message = f"The engine stopped {ticket.crashes} times during this request ({cause}). Try again."
            self._fail(ticket, EngineUnavailableError(message))
        return culprit is not None

    def deliver(self, events: list[EngineEvent]) -> None:
        for request_id, event in events:
            if (ticket := self._sent.get(request_id)) is None:
                continue
            if isinstance(event, Failure):
                kind = UserError if event.is_bad_request else RequestFailedError
                ticket.put((EngineUnavailableError if event.can_retry else kind)(event.message))
            else:
                ticket.put(event)
            if isinstance(event, Failure) or event.finish_reason:
                del self._sent[request_id]
                ticket.sent_as = None
                self._close(ticket)
                continue
            if ticket.unread >= MAX_UNREAD_TOKENS:
                ticket.paused_at = _now()
                self._withdraw(ticket)
            if ticket.paused_at is not None or self._suspects.has_passed(ticket):
                self._release(ticket)

    def drop_unread(self, after_seconds: float) -> None:
        """Or clients that never read would fill the queue for good."""
        for ticket in list(self._tickets):
            if ticket.paused_at is not None and _now() - ticket.paused_at > after_seconds:
                message = (
                    f"The client did not read this reply for {after_seconds:g} s. Send the request again."
                )
                self._fail(ticket, EngineUnavailableError(message))

    def fail_all(self, reason: str) -> None:
        self.detach()
        for ticket in list(self._tickets):
            self._fail(ticket, EngineUnavailableError(reason))

    def _offer(self, ticket: RequestState) -> None:
        is_due = ticket in self._tickets and ticket.sent_as is None and ticket.paused_at is None
        if not (is_due and self._send and ticket.request and self._suspects.on_trial in (None, ticket)):
            return
        if (tokens := len(ticket.request.prompt) + len(ticket.generated)) >= self._max_model_len:
            message = (
                f"The engine restarted with room for {self._max_model_len:,} tokens, and this request has "
                f"{tokens:,}. Shorten the prompt."
            )
            self._fail(ticket, EngineUnavailableError(message))
            return
        # One that has had its turn goes to the back of the line for memory.
        since = time.time() if ticket.generated or ticket.crashes else ticket.arrived_at
        ticket.sent_as = next(self._ids)
        self._sent[ticket.sent_as] = ticket
        previous, self._last_sent = self._last_sent, ticket.remainder()
        self._send(wire.Add(ticket.sent_as, self._last_sent, since).after(previous))

    def _offer_all(self) -> None:
        if suspect := self._suspects.on_trial:
            self._offer(suspect)
            return
        for ticket in sorted(self._tickets, key=lambda ticket: ticket.arrived_at):
            self._offer(ticket)

    def _withdraw(self, ticket: RequestState) -> None:
        if ticket.sent_as is None:
            return
        if self._send:
            self._send(wire.Cancel(ticket.sent_as))
        del self._sent[ticket.sent_as]
        ticket.sent_as = None

    def _release(self, ticket: RequestState) -> None:
        """It is no longer a suspect. If it was on trial, the next has its turn, or else everybody."""
        was_on_trial = ticket is self._suspects.on_trial
        self._suspects.release(ticket)
        if was_on_trial:
            if self._suspects.on_trial:
                self._withdraw(ticket)
            self._offer_all()

    def _fail(self, ticket: RequestState, error: Exception) -> None:
        ticket.put(error)
        self._close(ticket)

    def _close(self, ticket: RequestState) -> None:
        if ticket in self._tickets and ticket.request:
            self._open_by_client -= Counter([ticket.request.origin.client])
        self._tickets.pop(ticket, None)
        self._withdraw(ticket)
        self._release(ticket)
        self._active_at = _now()
