"""Starts the other ranks, here or over ssh, and lets them in."""

import collections
import contextlib
import functools
import logging
import os
import re
import secrets
import select
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from mlxserve.core.errors import UserError
from mlxserve.core.ports import open_listener
from mlxserve.core.ranks import (
    SECRET_VARIABLE,
    WATCHDOG_MODULE,
    WORKER_MODULE,
    Invitation,
    RankSettings,
    checked_secret,
    explain_status,
)
from mlxserve.core.wire import Progress
from mlxserve.runtime.ranks.addresses import join_address, local_network_advice, own_interfaces
from mlxserve.runtime.ranks.identity import VERSION
from mlxserve.runtime.ranks.link import Link
from mlxserve.runtime.ranks.messages import Dismissal, Hello
from mlxserve.runtime.runner_factory import Report

logger = logging.getLogger(__name__)

# Without a terminal a password cannot be typed, and a dead link must not keep ssh alive.
_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=8", "-oServerAliveInterval=5")
_STARTING_SECONDS = 90
_ASKING_SECONDS = 15
_POLL_SECONDS = 0.2
_LAST_OUTPUT_SECONDS = 0.5


class Child:
    """Runs a rank, or the ssh that runs one. It stays in our process group, and ends with its input."""

    def __init__(self, ranks: RankSettings, invitation: Invitation) -> None:
        self._is_remote = invitation.rank not in ranks.beside(0)
        command = [sys.executable, "-P", "-m", WORKER_MODULE]
        if self._is_remote:
            watchdog = shlex.join([sys.executable, "-P", "-m", WATCHDOG_MODULE])
            command = [*_SSH, "--", ranks.hosts[invitation.rank].name, f"exec {watchdog}"]
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise UserError(
                f"Cannot run {command[0]} for {ranks.label(invitation.rank)}: {error.strerror}. Install it, "
                "or use --wait-for-workers."
            ) from None
        self._last_line: collections.deque[bytes] = collections.deque([b""], maxlen=1)
        self._reading = threading.Thread(target=self._keep_last_line, name="rank output", daemon=True)
        self._reading.start()
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(invitation.as_line())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def cause_of_end(self) -> str | None:
        """Returns why it has ended, or None if it still runs after a moment."""
        self._reading.join(_LAST_OUTPUT_SECONDS)
        try:
            status = self._process.wait(_LAST_OUTPUT_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        return explain_status(status, self._last_line[0].decode(errors="replace"))

    def advice(self) -> str:
        if not self._is_remote:
            return ""
        cause = self.cause_of_end() or ""
        # Python has found mlxserve there, but not this part of it.
        if re.search(r"No module named '?mlxserve\.", cause):
            return f" That host has another release of mlxserve. Install {VERSION} on every machine."
        return local_network_advice(cause) or (
            f" ssh must work without a password, and mlxserve be installed for {sys.executable} there too."
        )

    def _keep_last_line(self) -> None:
        assert self._process.stdout is not None
        self._last_line.extend(line for line in self._process.stdout if line.strip())


def admit(
    ranks: RankSettings, timeout_seconds: float, report: Report
) -> Iterator[tuple[int, Link, Child | None]]:
    """Yields each rank as it joins. Nothing listens once the last has."""
    secret = checked_secret(os.environ.get(SECRET_VARIABLE)) if ranks.by_hand else secrets.token_hex(32)
    missing = set(range(1, ranks.size))
    with contextlib.ExitStack() as cleanup:
        listeners, addresses = _listen_for_all(ranks, cleanup, report)
        children = {}
        for rank, (host, port) in addresses.items():
            if ranks.by_hand:
                command = f"mlxserve worker {host}:{port} --rank {rank}"
                logger.info("Waiting for %s. Run there: %s", ranks.label(rank), command)
            else:
                children[rank] = Child(ranks, Invitation(host, port, rank, secret, server_pid=os.getppid()))
        timeout_seconds = timeout_seconds if ranks.by_hand else _STARTING_SECONDS
        deadline = time.monotonic() + timeout_seconds
        while missing:
            report(Progress("Waiting for the other ranks"))
            for listener in select.select(listeners, [], [], _POLL_SECONDS)[0]:
                if joined := _greet(listener, secret, missing):
                    missing.remove(joined[0])
                    yield *joined, children.pop(joined[0], None)
            for rank, child in children.items():
                if child.has_ended:
                    raise UserError(
                        f"Could not start {ranks.label(rank)}: {child.cause_of_end()}.{child.advice()}"
                    )
            if missing and time.monotonic() > deadline:
                places = dict.fromkeys("{}:{}".format(*addresses[rank]) for rank in sorted(missing))
                raise UserError(
                    f"No word came from {' or '.join(map(ranks.label, sorted(missing)))} in "
                    f"{timeout_seconds:g} s. It must run, and reach {' or '.join(places)} (--rank-address)."
                )


def _listen_for_all(
    ranks: RankSettings, cleanup: contextlib.ExitStack, report: Report
) -> tuple[list[socket.socket], dict[int, tuple[str, int]]]:
    """Returns a listener for each address that is needed, and the host and port at which each rank joins."""
    first, port = ranks.address
    listeners = {first: cleanup.enter_context(_listen(ranks.address))}
    interfaces, addresses = own_interfaces(), {}
    for rank in range(1, ranks.size):
        report(Progress("Waiting for the other ranks"))
        host = join_address(ranks, rank, interfaces, functools.partial(_ssh_source, ranks))
        if host not in listeners:
            listeners[host] = cleanup.enter_context(_listen((host, port)))
        addresses[rank] = listeners[host].getsockname()
    return list(listeners.values()), addresses


def _ssh_source(ranks: RankSettings, rank: int) -> str:
    """Returns the address from which a rank's host sees our ssh come."""
    # Without -4, ssh reaches a name such as mac2.local over IPv6.
    command = [*_SSH, "-4", "--", ranks.hosts[rank].name, "printenv SSH_CONNECTION"]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ASKING_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    if cause := result.returncode and result.stderr.strip().rpartition("\n")[2].rstrip("."):
        advice = local_network_advice(cause) or " ssh must work without a password, and over IPv4."
        raise UserError(f"Could not start {ranks.label(rank)}: {cause}.{advice}")
    # The last line, since a shell's start-up files may print too.
    return result.stdout.strip().rpartition("\n")[2].partition(" ")[0]


def _listen(address: tuple[str, int]) -> socket.socket:
    try:
        listener = open_listener(*address)
    except OSError as error:
        raise UserError(
            f"Cannot listen for the other ranks on {address[0]}:{address[1]}: {error.strerror}. "
            "Start the server on the hostfile's first host, or choose another --rank-address."
        ) from None
    listener.setblocking(False)
    return listener


def _greet(listener: socket.socket, secret: str, missing: set[int]) -> tuple[int, Link] | None:
    try:
        connection, (address, _) = listener.accept()
    except OSError:
        return None
    try:
        link = Link(connection, secret, is_leader=True)
        while not (messages := link.receive()):
            pass
        if not isinstance(hello := messages[0], Hello):
            raise ConnectionError("it did not introduce itself")
        if hello.version != VERSION:
            reason = (
                f"Rank {hello.rank} has {hello.version}, and rank 0 has {VERSION}. Install the same on both."
            )
            link.send(Dismissal(reason))
            raise UserError(reason)
        if hello.rank not in missing:
            wanted = " or ".join(map(str, sorted(missing)))
            link.send(Dismissal(f"Rank {hello.rank} is not wanted. Give --rank {wanted}."))
            raise ConnectionError(f"rank {hello.rank} is not wanted")
    except OSError as error:
        logger.warning("Turned away a connection from %s: %s.", address, error.strerror or error)
        connection.close()
        return None
    return hello.rank, link
