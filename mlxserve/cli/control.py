"""The `stop` and `logs` commands end a running server or one of its models, and show its log."""

import contextlib
import os
import signal
import sys
import time
from collections import deque
from typing import BinaryIO

from mlxserve.cli.servers import OwnServer, ask, own_servers
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable, printable_line
from mlxserve.launcher.client import api_root
from mlxserve.launcher.home import home_folder, latest_log_path
from mlxserve.server.http.access import is_this_machine

_USUAL_URL = "http://127.0.0.1:8000"
# Open requests get --shutdown-timeout, and a large model then has its memory to unwire.
_STOP_SECONDS = 120
_POLL_SECONDS = 0.1


def stop_model(model: str, url: str | None, api_key: str | None) -> None:
    url = url or (_only_server().url if own_servers() else _USUAL_URL)
    body = {"model": model}
    state = ask(url, api_key, lambda endpoint: endpoint.call("/models/unload", body, _STOP_SECONDS))["state"]
    is_busy = state in ("ready", "loading")
    print(
        printable_line(
            f"{model} unloads when its requests have ended." if is_busy else f"{model} is unloaded."
        )
    )


def stop_server(url: str | None) -> None:
    """It takes a signal and no route, so that only the user who started the server can stop it."""
    server = _only_server() if url is None else _server_at(url)
    with contextlib.suppress(ProcessLookupError):
        os.kill(server.pid, signal.SIGTERM)
        os.kill(server.pid, signal.SIGCONT)  # it may be suspended
    deadline = time.monotonic() + _STOP_SECONDS
    while server in own_servers():
        if time.monotonic() > deadline:
            raise UserError(
                f"The server (pid {server.pid}) is still finishing its requests. Run this again to end them."
            )
        time.sleep(_POLL_SECONDS)
    print(f"Stopped the server at {server.url}.")


def _only_server() -> OwnServer:
    if not (servers := own_servers()):
        raise UserError("No server of yours is running. `mlxserve ps` lists those that are.")
    if len(servers) > 1:
        raise UserError(
            f"You have servers at {' and '.join(each.url for each in servers)}. Name one with --url."
        )
    return servers[0]


def _server_at(url: str) -> OwnServer:
    root = api_root(url)
    for server in own_servers():
        if server.port == root.port and (
            is_this_machine(root.host) or api_root(server.url).host == root.host
        ):
            return server
    raise UserError(
        f"No server of yours runs at {url}. Only the user who started one can stop it, on its machine."
    )


def print_log(lines: int, follows: bool) -> None:
    """Print the end of the log of the server that started last."""
    path = latest_log_path(home_folder())
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise UserError(f"There is no log at {path}. A server writes one when it starts.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    with contextlib.suppress(KeyboardInterrupt), file:
        _print(b"".join(deque(file, lines)))
        if follows:
            _follow(file)


def _follow(file: BinaryIO) -> None:
    """Go on with the new file when the log is rotated, or when another server starts."""
    while True:
        time.sleep(_POLL_SECONDS)
        _print(file.read())
        with contextlib.suppress(FileNotFoundError):
            path = latest_log_path(home_folder())
            if (
                not os.path.samestat(path.stat(), os.fstat(file.fileno()))
                or path.stat().st_size < file.tell()
            ):
                file, old = path.open("rb"), file
                old.close()


def _print(data: bytes) -> None:
    sys.stdout.write(printable(data.decode(errors="replace")))
    sys.stdout.flush()
