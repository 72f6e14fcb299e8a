"""Runs a server from start to stop, for the `run` and `serve` commands."""

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from mlxserve.catalog.aliases import default_model
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import memory_limit_bytes
from mlxserve.core.terminal import printable
from mlxserve.launcher import logs
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.home import home_folder, note_log_path, usual_log_path
from mlxserve.launcher.http_server import access_to, listen, local_url, raise_open_file_limit
from mlxserve.launcher.models import on_absent_disks, prepare_models
from mlxserve.launcher.progress import ProgressDisplay
from mlxserve.launcher.reload import Reloader
from mlxserve.launcher.retention import sweeping
from mlxserve.launcher.server_thread import ServerThread
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.keys import refuse_empty_variable
from mlxserve.launcher.settings.server_config import ServerConfig, named_models
from mlxserve.launcher.summary import startup_summary
from mlxserve.supervisor.process import describe_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadyServer:
    """Describes a server that has started, to a client in its own process."""

    url: str
    model: str
    """The name of its first model."""
    api_key: str | None
    summary: str
    log_path: Path
    wait_unless: Callable[[Future[Any]], None]
    """Waits for a future, but raises the server's error if it fails first."""


Chat = Callable[[ReadyServer], int | None]
"""Prints the summary and uses the server. It returns the exit status, or None to leave the server running."""


def run_server(config: ServerConfig, chat: Chat | None = None) -> int:
    """Serve until a signal comes or `chat` ends, and return the exit status.

    A config with neither models nor the library gets the default model.
    """
    logs.log_to_terminal(in_background=True)
    try:
        return _serve(config, chat)
    finally:
        logs.flush()


def _serve(config: ServerConfig, chat: Chat | None) -> int:
    flags = config.flags
    refuse_empty_variable(flags.api_key)
    if flags.log_file:
        logs.check_log_file(flags.log_file)
        if not logs.log_to_file(flags.log_file):
            raise UserError(f"Cannot write {flags.log_file}. Give --log-file another path.")
    else:
        logs.copy_to_file(usual_log_path(home_folder()))
    log_path = flags.log_file or usual_log_path(home_folder())
    all_flags = [flags, *(entry.flags for entry in config.models)]
    for notice in dict.fromkeys(notice for each in all_flags for notice in each.notices()):
        logger.info("%s", notice)
    for warning in dict.fromkeys([*config.warnings, *(w for each in all_flags for w in each.warnings())]):
        logger.warning("%s", warning)
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, _terminate)
    reloader = Reloader()
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(flags.host, flags.port))
        if chat is None or flags.port:  # or it is only there for one answer
            note_log_path(home_folder(), log_path)
        cleanup.enter_context(sweeping(home_folder()))
        url, access = local_url(listener), access_to(listener, flags)
        share = cleanup.enter_context(FrontShare(home_folder(), url, flags.memory()))
        with ProgressDisplay() as progress:
            needs_default = not config.models and (chat is not None or not flags.library)
            entries = named_models([_choose_default(flags)], flags) if needs_default else config.models
            prepared = prepare_models(entries, share, progress)
            server = ServerThread(
                prepared, flags, share, listener, access, progress, on_absent_disks(entries)
            )
            cleanup.callback(server.stop)
            server.wait_until_ready()
        with contextlib.suppress(KeyboardInterrupt), _draining_at_sigterm(server, flags.shutdown_timeout):
            reloader.start(config, entries, server, share)
            infos = {each.entry.name: (each.supervisor.info, each.model.defaults) for each in prepared}
            summary = startup_summary(infos, url, flags.idle_seconds if flags.library else None)
            logs.flush()
            if chat:
                key = next(iter(access.api_keys), None)
                ready = ReadyServer(url, entries[0].name, key, summary, log_path, server.wait_for_failure)
                if (status := chat(ready)) is not None:
                    return status
            else:
                logs.write_line(printable(summary), sys.stdout)
            server.wait_for_failure()
    return 0


class _Terminated(SystemExit):
    """SIGTERM raises this on the main thread."""


def _terminate(signal_number: int, frame: object) -> NoReturn:
    raise _Terminated(0)


@contextlib.contextmanager
def _draining_at_sigterm(server: ServerThread, seconds: float) -> Iterator[None]:
    """Let open requests finish after SIGTERM. A second signal cuts the wait short."""
    try:
        yield
    except _Terminated:
        logger.info("Stopping. Open requests have %g s to finish (--shutdown-timeout).", seconds)
        server.drain(seconds)


def _choose_default(flags: ServerFlags) -> str:
    device = asyncio.run(describe_device())
    model = default_model(device.is_gpu, memory_limit_bytes(device.limit_bytes, flags.memory()))
    logger.info("No model named: taking %s, the best default for this %s.", model, device.name)
    return model
