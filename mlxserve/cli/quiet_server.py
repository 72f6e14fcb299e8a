"""uvicorn's server and its event loop, fitted to a machine that idles, sleeps and runs short."""

import asyncio
import contextlib
import errno
import logging
import math
import socket
import time
from typing import Any

import uvicorn

from mlxserve.server.connection import Connection

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1
_WARN_EVERY_SECONDS = 60


class AwakeLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock stands still while the process is suspended, so that no timeout runs out.

    The monotonic clock stops only while the machine sleeps. This loop reads it at least once a second, so a
    longer gap is time in which it did not run.
    """

    def __init__(self) -> None:
        super().__init__()
        self._read_at, self._suspended_seconds = time.monotonic(), 0.0
        self._tick()

    def time(self) -> float:
        now = time.monotonic()
        self._suspended_seconds += max(now - self._read_at - 2 * _TICK_SECONDS, 0)
        self._read_at = now
        return now - self._suspended_seconds

    def _tick(self) -> None:
        self.call_later(_TICK_SECONDS, self._tick)


class QuietServer(uvicorn.Server):
    """Does without the ten wake-ups a second that were a third of an idle server's work."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._stopping = asyncio.Event()
        self._warned_at = -math.inf

    def stop(self) -> None:
        self.should_exit = True
        self._stopping.set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._handle_loop_error)
        await super().startup(sockets)

    async def main_loop(self) -> None:
        while not await self.on_tick(0):  # tick 0 renews the Date header
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._stopping.wait()

    def _handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Close the idle connections when a new one finds no file descriptor."""
        number = getattr(context.get("exception"), "errno", None)
        if "socket" not in context or number not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
            return
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection) and connection.idle_seconds > _TICK_SECONDS:
                connection.transport.close()
        if loop.time() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = loop.time()
            logger.warning("File descriptors are short, so new connections wait. See `ulimit -n`.")
