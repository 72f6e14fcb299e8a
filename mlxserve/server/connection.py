"""Uvicorn's HTTP connection, which of itself would wait for ever for a client that is stuck."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

STUCK_SECONDS = 600.0


class Connection(H11Protocol):
    """Dropped when, between two looks, its client has read none of a reply or finished no request's head."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look(self, before: tuple[object, int] | None) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        now = (self.cycle, unsent_bytes)
        if now == before and (unsent_bytes or self.cycle is None or self.cycle.response_complete):
            self.transport.abort()  # closing would wait until the rest has been sent
        self._next_look: asyncio.TimerHandle = self.loop.call_later(STUCK_SECONDS, self._look, now)
