"""Reads the config file again at SIGHUP, and changes a running server's keys and models to match."""

import logging
import os
import signal
import threading
from collections.abc import Sequence
from dataclasses import replace

from mlxserve.core.errors import UserError
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.models import PreparedModel, on_absent_disks, prepare_models
from mlxserve.launcher.server_thread import ServerThread
from mlxserve.launcher.settings.flags import Scope, ServerFlags, flag_name, flags_in
from mlxserve.launcher.settings.server_config import ModelEntry, ServerConfig

logger = logging.getLogger(__name__)

_DISK_CHECK_SECONDS = 2
_FIXED_FLAGS = sorted(flags_in(Scope.SERVER, Scope.LISTENER) - {"api_key", "library", "allow_pull"})


class Reloader:
    """Takes SIGHUP from the start, and reloads on a thread of its own once there is a server."""

    def __init__(self) -> None:
        self._wanted = threading.Event()
        # Under nohup, the server is meant to outlast its terminal.
        is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._terminals = [] if is_detached else list(filter(os.isatty, range(3)))
        signal.signal(signal.SIGHUP, self._on_signal)

    def start(
        self, config: ServerConfig, entries: Sequence[ModelEntry], server: ServerThread, share: FrontShare
    ) -> None:
        """`entries` are the config's models, or else the default that `run` chose."""
        running = _RunningConfig(config, entries, server, share)

        def work() -> None:
            while True:
                is_wanted = self._wanted.wait(_DISK_CHECK_SECONDS if running.absent else None)
                try:
                    if is_wanted:
                        self._wanted.clear()
                        running.reread()
                    else:
                        running.look_for_disks()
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


class _RunningConfig:
    """Holds the config that a server obeys, and replaces it."""

    def __init__(
        self, config: ServerConfig, entries: Sequence[ModelEntry], server: ServerThread, share: FrontShare
    ) -> None:
        self._first, self._server, self._share = config, server, share
        self._fixed = {name: getattr(config.flags, name) for name in _FIXED_FLAGS}
        self._default = () if config.models else entries
        self._entries, self._flags = entries, config.flags
        self.absent = on_absent_disks(entries)

    def reread(self) -> None:
        if self._first.reread is None:
            logger.info("SIGHUP changes nothing, since the server was started without --config.")
            return
        config = self._first.reread()
        if self._server.has_keys and not config.flags.api_key:
            raise UserError("It has no key, which would leave the server open. If you want that, restart it.")
        entries = [replace(e, flags=replace(e.flags, **self._fixed)) for e in config.models or self._default]
        if not (entries or config.flags.library):
            raise UserError("It names no model. Add one, or library = true.")
        self._apply(entries, replace(config.flags, **self._fixed))
        for warning in config.warnings:
            logger.warning("%s", warning)
        changed = [name for name, value in self._fixed.items() if getattr(config.flags, name) != value]
        if changed:
            logger.warning("Only a restart changes %s.", ", ".join(map(flag_name, changed)))
        keys = config.flags.api_key or ()
        logger.info("The config file was read again: %d named model(s), %d key(s).", len(entries), len(keys))

    def look_for_disks(self) -> None:
        if (absent := on_absent_disks(self._entries)) != self.absent:
            self.absent = absent  # so that a model that fails is tried only once
            self._apply(self._entries, self._flags)

    def _apply(self, entries: Sequence[ModelEntry], flags: ServerFlags) -> None:
        """Some faults show only when an engine loads. The old models then come back."""
        models = self._prepared(entries)
        try:
            self._server.reconfigure(models, flags, absent := on_absent_disks(entries))
        except UserError:
            self._server.reconfigure(self._prepared(self._entries), self._flags, self.absent)
            raise
        self._entries, self._flags, self.absent = entries, flags, absent

    def _prepared(self, entries: Sequence[ModelEntry]) -> list[PreparedModel]:
        running = {each.entry.name: each for each in self._server.named_models}
        return prepare_models(entries, self._share, lambda progress: None, running)
