"""Accepts HTTP connections while there are file descriptors to spare, and closes idle and stuck ones."""

import asyncio
import errno
import itertools
import os
import resource
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

STUCK_SECONDS = 600.0
IDLE_SECONDS = 120
"""Longer than clients keep idle connections, so that they never reuse one that we are closing."""
SURPLUS_IDLE_SECONDS = 20.0
"""The same for those beyond KEPT_IDLE_CONNECTIONS. Most clients give theirs up within 15 s."""
KEPT_IDLE_CONNECTIONS = 16
_MOST_DESCRIPTORS = 10240
# For engines, the ledger, tokenizers and imports.
_SPARE_DESCRIPTORS = 64


class Listener(socket.socket):
    """Leaves new connections in the backlog while they would take the process's last file descriptors."""

    _has_paused = False

    def accept(self) -> tuple[socket.socket, Any]:
        # At EMFILE asyncio pauses for a second, but first tries again once for each place in the backlog.
        if self._has_paused:
            self._has_paused = False
            raise BlockingIOError
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = _MOST_DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit, _MOST_DESCRIPTORS)
        try:
            os.close(lowest_free := os.dup(self.fileno()))
            if lowest_free >= limit - min(_SPARE_DESCRIPTORS, limit // 4):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        except OSError:
            self._has_paused = True
            raise
        return super().accept()


class Connection(H11Protocol):
    """Uvicorn's connection, which of itself would wait for ever for a client that is silent or stuck."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._answered_at = self.loop.time()
        self._unsent_bytes, self._read_at = 0, self._answered_at
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._answered_at = self._read_at = self.loop.time()
        answered = self.cycle
        super().on_response_complete()
        if self.cycle is answered:  # no request has followed, and uvicorn would keep this one until then
            answered.body = type(answered.body)()
            if not answered.more_body:
                self.cycle = self.scope = self.headers = None  # type: ignore[assignment]

    @property
    def idle_seconds(self) -> float:
        """For how long it has had nothing to answer or send. Half a request's head counts as nothing."""
        is_busy = self.cycle is not None and not self.cycle.response_complete
        if is_busy or self.transport.is_closing() or self.transport.get_write_buffer_size():
            return 0
        return self.loop.time() - self._answered_at

    def _look(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._read_at = unsent_bytes, self.loop.time()
        if self.loop.time() - self._read_at > STUCK_SECONDS:
            self.transport.abort()  # closing would wait until the rest has been sent
        elif self.idle_seconds > IDLE_SECONDS or (
            self.idle_seconds > SURPLUS_IDLE_SECONDS and self._is_surplus
        ):
            self.transport.close()
        seconds = min(STUCK_SECONDS, IDLE_SECONDS, SURPLUS_IDLE_SECONDS) / 2
        self._next_look: asyncio.TimerHandle = self.loop.call_later(seconds, self._look)

    @property
    def _is_surplus(self) -> bool:
        idle = (each for each in self.connections if isinstance(each, Connection) and each.idle_seconds)
        return any(itertools.islice(idle, KEPT_IDLE_CONNECTIONS, None))
