"""Tracks the requests that are open on one model. They outlast an engine that unloads or dies.

A request can be taken from the engine and sent again with the tokens that it has so far. That carries it over
a restart, lets a suspect run alone, and holds back one whose client does not read.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.scheduler.scheduler import EngineEvent
from mlxserve.supervisor.quarantine import Quarantine, RefusedRequests
from mlxserve.supervisor.request_state import MAX_UNREAD_TOKENS, RequestState

_MAX_UNEXPLAINED_CRASHES = 4


def _now() -> float:
    """Returns the event loop's time, which in a server stands still while the process is suspended."""
    return asyncio.get_running_loop().time()


class RequestTracker:
    """Sends each open request to the present engine, and routes that engine's outputs back to it."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._open: dict[RequestState, None] = {}  # an ordered set
        self._open_by_client: Counter[str] = Counter()
        self._sent: dict[int, RequestState] = {}
        self._stepping: list[RequestState] = []
        self._quarantine = Quarantine()
        self._refused = RefusedRequests()
        self._send: Callable[[wire.ToEngine], None] | None = None
        self._last_sent: Request | None = None
        self._max_model_len = 0
        self._opened = asyncio.Event()
        self._active_at = 0.0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def sent(self) -> int:
        """How many the engine has."""
        return len(self._sent)

    @property
    def oldest_arrival(self) -> float | None:
        return min((state.arrived_at for state in self._open), default=None)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._open else _now() - self._active_at

    def note_activity(self) -> None:
        self._active_at = _now()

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
        """Wait until a request is open."""
        while not self._open:
            self._opened.clear()
            await self._opened.wait()

    @contextlib.contextmanager
    def open(self, request: Request | None, arrived_at: float) -> Iterator[RequestState]:
        if request:
            self._refused.check(request)
        state = RequestState(request, arrived_at)
        self._open[state] = None
        if request:
            self._open_by_client[request.origin.client] += 1
        self._opened.set()
        self._offer(state)
        try:
            yield state
        finally:
            self._close(state)

    async def next(self, state: RequestState) -> Output | None:
        if state.paused_at is not None and state.unread <= MAX_UNREAD_TOKENS // 2:
            state.paused_at = None
            self._offer(state)
        return await state.next()

    def attach(self, send: Callable[[wire.ToEngine], None], max_model_len: int) -> None:
        """Send the open requests to an engine that has just loaded, and wake those who waited for it."""
        self._send, self._max_model_len, self._active_at = send, max_model_len, _now()
        for state in list(self._open):
            if state.request is None:
                state.put(None)
        self._offer_all()

    def detach(self) -> None:
        self._send, self._last_sent, self._stepping = None, None, []
        for state in list(self._sent.values()):
            self._withdraw(state)

    def forget(self, keys: frozenset[bytes]) -> None:
        """Tells the engine, if there is one. The next one starts with an empty pool anyway."""
        if self._send:
            self._send(wire.Forget(keys))

    def note_stepping(self, request_ids: frozenset[int]) -> None:
        self._stepping = [self._sent[each] for each in sorted(request_ids) if each in self._sent]

    def note_prefilled(self, prefilled: Mapping[int, int]) -> None:
        for request_id, tokens in prefilled.items():
            if state := self._sent.get(request_id):
                state.on_prefill(tokens)

    def note_crash(self, cause: str) -> bool:
        """Detach after a crash that a request may have caused, and return whether that one is found."""
        stepping = [each for each in self._stepping if each in self._open and each.paused_at is None]
        culprit = self._quarantine.note_crash(stepping, dict.fromkeys([*stepping, *self._sent.values()]))
        self.detach()
        if culprit and culprit.request:
            message = (
                f"This request stopped the engine twice ({cause}), so it is refused. Change or shorten it."
            )
            self._refused.add(culprit.request, message)
            self._fail(culprit, RequestFailedError(message))
            self._quarantine.reset_crashes(self._open)
        for state in [each for each in self._open if each.crashes >= _MAX_UNEXPLAINED_CRASHES]:
            message = f"The engine stopped {state.crashes} times during this request ({cause}). Try again."
            self._fail(state, EngineUnavailableError(message))
        return culprit is not None

    def deliver(self, events: list[EngineEvent]) -> None:
        for request_id, event in events:
            if (state := self._sent.get(request_id)) is None:
                continue
            if isinstance(event, Failure):
                kind = UserError if event.is_bad_request else RequestFailedError
                state.put((EngineUnavailableError if event.can_retry else kind)(event.message))
            else:
                state.put(event)
            if isinstance(event, Failure) or event.finish_reason:
                del self._sent[request_id]
                state.sent_as = None
                self._close(state)
                continue
            if state.unread >= MAX_UNREAD_TOKENS:
                state.paused_at = _now()
                self._withdraw(state)
            if state.paused_at is not None or self._quarantine.has_passed(state):
                self._release(state)

    def drop_unread(self, after_seconds: float) -> None:
        """Fail the replies that nobody has read for so long, or they would fill the queue for good."""
        for state in list(self._open):
            if state.paused_at is not None and _now() - state.paused_at > after_seconds:
                message = (
                    f"The client did not read this reply for {after_seconds:g} s. Send the request again."
                )
                self._fail(state, EngineUnavailableError(message))

    def fail_all(self, reason: str) -> None:
        self.detach()
        for state in list(self._open):
            self._fail(state, EngineUnavailableError(reason))

    def _offer(self, state: RequestState) -> None:
        is_due = state in self._open and state.sent_as is None and state.paused_at is None
        if not (is_due and self._send and state.request and self._quarantine.isolated in (None, state)):
            return
        tokens = len(state.request.prompt) + len(state.generated)
        if tokens >= state.request.longest_length(self._max_model_len):
            message = (
                f"The engine restarted with room for {self._max_model_len:,} tokens, and this request has "
                f"{tokens:,}. Shorten the prompt."
            )
            self._fail(state, EngineUnavailableError(message))
            return
        # One that has had its turn goes to the back of the line for memory.
        since = time.time() if state.generated or state.crashes else state.arrived_at
        state.sent_as = next(self._ids)
        self._sent[state.sent_as] = state
        request = state.remainder()
        # Its pixels must not outlast its reservation.
        previous, self._last_sent = self._last_sent, replace(request, tiles=()) if request.tiles else request
        self._send(wire.Add(state.sent_as, request, since).after(previous))

    def _offer_all(self) -> None:
        if suspect := self._quarantine.isolated:
            self._offer(suspect)
            return
        for state in sorted(self._open, key=lambda state: state.arrived_at):
            self._offer(state)

    def _withdraw(self, state: RequestState) -> None:
        if state.sent_as is None:
            return
        if self._send:
            self._send(wire.Cancel(state.sent_as))
        del self._sent[state.sent_as]
        state.sent_as = None

    def _release(self, state: RequestState) -> None:
        """Take it out of quarantine. If it ran alone, the next suspect does so, or else all go on."""
        was_isolated = state is self._quarantine.isolated
        self._quarantine.release(state)
        if was_isolated:
            if self._quarantine.isolated:
                self._withdraw(state)
            self._offer_all()

    def _fail(self, state: RequestState, error: Exception) -> None:
        state.put(error)
        self._close(state)

    def _close(self, state: RequestState) -> None:
        if state in self._open and state.request:
            self._open_by_client -= Counter([state.request.origin.client])
        self._open.pop(state, None)
        self._withdraw(state)
        self._release(state)
        self._active_at = _now()
