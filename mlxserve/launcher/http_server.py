"""Opens the listening socket, and runs uvicorn on it on a machine that idles and sleeps."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import math
import resource
import socket
import time
from typing import Any

import uvicorn

from mlxserve.core.errors import UserError
from mlxserve.core.ports import open_listener
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.keys import checked_keys
from mlxserve.server.http.access import Access, admits_any_site, read_origins
from mlxserve.server.http.connection import Connection, Listener

logger = logging.getLogger(__name__)

_BACKLOG = 2048
# macOS starts a process with 256 open files, and refuses limits far below its "unlimited" hard one.
_OPEN_FILE_LIMITS = (65536, 10240)

_TICK_SECONDS = 1
_WARN_EVERY_SECONDS = 60


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in _OPEN_FILE_LIMITS:
        wanted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = open_listener(host, port, _BACKLOG)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use. Stop the other server, or choose another with --port."
            ) from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None
    # Accepted sockets inherit this. Without it, small stream chunks wait for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Listener(fileno=listener.detach())


def access_to(listener: socket.socket, flags: ServerFlags) -> Access:
    """Warns if it lets strangers in."""
    keys = () if flags.api_key is None else tuple(checked_keys(flags.api_key))
    origins = read_origins(flags.allowed_origins or ())
    address = listener.getsockname()[0]
    is_loopback = ipaddress.ip_address(address).is_loopback
    remedy = "Set MLXSERVE_API_KEY or --api-key."
    if not keys and not is_loopback:
        logger.warning(
            "Listening on %s without a key: anyone who can reach it can use it. %s", address, remedy
        )
    elif not keys and admits_any_site(origins):
        logger.warning("Every web page that you open can use this server. %s", remedy)
    if len(keys) > 1:
        logger.info("Clients may send any of %d API keys.", len(keys))
    return Access(keys, origins, flags.host if is_loopback else None, (flags.root_path or "").rstrip("/"))


def local_url(listener: socket.socket) -> str:
    """Return the URL at which a client on this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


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
