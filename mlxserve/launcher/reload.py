"""Reads the config file again at SIGHUP, and changes a running server's keys and models to match."""

import logging
import os
import signal
import threading
from dataclasses import replace

from mlxserve.core.errors import UserError
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.models import prepare_models
from mlxserve.launcher.server_thread import ServerThread
from mlxserve.launcher.settings.flags import Scope, flag_name, flags_in
from mlxserve.launcher.settings.server_config import ServerConfig

logger = logging.getLogger(__name__)

_FIXED_FLAGS = sorted(flags_in(Scope.SERVER, Scope.LISTENER) - {"api_key", "library", "allow_pull"})


class Reloader:
    """Takes SIGHUP from the start, and reloads on a thread of its own once there is a server."""

    def __init__(self) -> None:
        self._wanted = threading.Event()
        # Under nohup, the server is meant to outlast its terminal.
        is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._terminals = [] if is_detached else list(filter(os.isatty, range(3)))
        signal.signal(signal.SIGHUP, self._on_signal)

    def start(self, config: ServerConfig, server: ServerThread, share: FrontShare) -> None:
        """`config` has the models that the server began with."""

        def work() -> None:
            while self._wanted.wait():
                self._wanted.clear()
                try:
                    _reload(config, server, share)
                except UserError as error:
                    logger.error("The config file is refused, and nothing has changed. %s", error)
                except Exception:
                    logger.exception("The config file could not be applied.")

        threading.Thread(target=work, name="reload", daemon=True).start()

    def _on_signal(self, number: int, frame: object) -> None:
        # A terminal that closes sends the same signal, and is no terminal afterwards.
        if all(map(os.isatty, self._terminals)):
            self._wanted.set()
        else:
            signal.raise_signal(signal.SIGTERM)


def _reload(first: ServerConfig, server: ServerThread, share: FrontShare) -> None:
    if first.reread is None:
        logger.info("SIGHUP changes nothing, since the server was started without --config.")
        return
    config, fixed = first.reread(), {name: getattr(first.flags, name) for name in _FIXED_FLAGS}
    if server.has_keys and not config.flags.api_key:
        raise UserError("It has no key, which would leave the server open. If you want that, restart it.")
    # `run` chose its model itself if the file had none.
    entries = config.models or (() if config.flags.library else first.models)
    models = prepare_models(
        [replace(each, flags=replace(each.flags, **fixed)) for each in entries],
        share,
        lambda progress: None,
        running={each.entry.name: each for each in server.named_models},
    )
    server.reconfigure(models, replace(config.flags, **fixed), config.flags.api_key or ())
    for warning in config.warnings:
        logger.warning("%s", warning)
    if changed := [flag_name(name) for name, value in fixed.items() if getattr(config.flags, name) != value]:
        logger.warning("Only a restart changes %s.", ", ".join(changed))
    logger.info(
        "The config file was read again: %d named model(s), %d key(s).",
        len(models),
        len(config.flags.api_key or ()),
    )
