"""Starts servers for a benchmark, and always ends them with it."""

import contextlib
import itertools
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import httpx2
import psutil

from mlxserve.cli.bench.client import TimedClient
from mlxserve.cli.bench.target import BenchTarget, probe
from mlxserve.core.errors import UserError
from mlxserve.launcher import child
from mlxserve.launcher.settings.keys import as_variables, keys_in_environment

SERVE = (*child.COMMAND, "serve")
NO_SPECULATION = {"MLXSERVE_SPECULATIVE": "off"}
_START_SECONDS = 900


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    model: str | None = None
    """The name for requests. Default: the one that the server lists."""


def asks_for_speculation(launch: Launch) -> bool:
    """Whether the user has chosen to speculate, by a flag or a variable."""
    environment = {**os.environ, **launch.environment}
    choice = environment.get("MLXSERVE_SPECULATIVE") or "off"
    words = [part for word in launch.command for part in word.split("=", 1)]
    for flag, value in itertools.pairwise(words):
        if flag == "--speculative":
            choice = value
    return choice != "off" or "--draft-model" in words or bool(environment.get("MLXSERVE_DRAFT_MODEL"))


def with_two_keys(launch: Launch) -> Launch:
    """Return the launch of an mlxserve with two new keys, so that it can be asked as two clients."""
    keys = as_variables([secrets.token_hex(16) for _ in range(2)])
    return replace(launch, environment={**launch.environment, **keys})


def exit_on_signals() -> None:
    """Exit cleanly on SIGTERM and SIGHUP, which would otherwise leave the servers running."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


@contextlib.contextmanager
def started(launch: Launch, log_path: Path | None = None) -> Iterator[str]:
    """Gives the URL, on a free port, once /health is good. Its output is kept only in a `log_path`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with (
        open(log_path, "w+", errors="replace")
        if log_path
        else tempfile.TemporaryFile("w+", errors="replace") as log
    ):
        try:
            process = psutil.Popen(
                [*launch.command, "--host", "127.0.0.1", "--port", str(port)],
                env={**os.environ, **launch.environment},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            raise UserError(f"Cannot run {launch.command[0]}: {error.strerror}. Check its path.") from None
        try:
            url = f"http://127.0.0.1:{port}"
            _wait_until_healthy(url, process, log)
            yield url
        finally:
            child.stop(process)


def _wait_until_healthy(url: str, process: psutil.Popen, log: IO[str]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx2.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx2.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(0.2)
    log.seek(0)
    when = f" in {_START_SECONDS} s" if process.poll() is None else ""
    raise UserError(f"The server did not start{when}: {child.failure(log.read().strip().splitlines())}")


class OwnServer(contextlib.ExitStack):
    """A contender that is started when first needed, and again if a measure needs another command."""

    def __init__(self, launch_for: Callable[[str], Launch], timeout_seconds: float) -> None:
        super().__init__()
        self._launch_for = launch_for
        self._timeout_seconds = timeout_seconds
        self._launch: Launch | None = None
        self._target: BenchTarget | None = None

    def __call__(self, measure: str) -> BenchTarget:
        launch = self._launch_for(measure)
        if launch != self._launch:
            self._launch, self._target = launch, None
            self.close()
            url = self.enter_context(started(launch))
            keys: Sequence[str | None] = keys_in_environment(launch.environment) or [None]
            first, *others = (TimedClient(url, key, self._timeout_seconds) for key in keys)
            self._target = replace(probe(first, launch.model), second_endpoint=next(iter(others), None))
        if self._target is None:
            raise UserError("The server failed for an earlier measure.")
        return self._target
