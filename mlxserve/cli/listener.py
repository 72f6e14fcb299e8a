"""The listening socket, opened before anything slow so that a taken port is reported at once."""

import contextlib
import errno
import ipaddress
import logging
import resource
import socket

from mlxserve.cli.flags import ServerFlags
from mlxserve.cli.keys import checked_keys
from mlxserve.core.errors import UserError
from mlxserve.core.ports import open_listener
from mlxserve.server.access import Access
from mlxserve.server.connection import Listener
from mlxserve.server.origins import admits_any_site, read_origins

logger = logging.getLogger(__name__)

_BACKLOG = 2048
# macOS starts a process with 256 open files, and refuses limits far below its "unlimited" hard one.
_OPEN_FILE_LIMITS = (65536, 10240)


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
    """How a client on this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
