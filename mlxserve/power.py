"""Keeps a Mac from idle sleep while there is work, since macOS counts only a person's input as activity."""

import errno
import logging
import os
import subprocess
from typing import Self

from mlxserve.system import macos_version

logger = logging.getLogger(__name__)


class StayAwake:
    """Holds a power assertion on a Mac, and does nothing elsewhere.

    The assertion belongs to a `caffeinate` that watches this process, so not even a kill leaves it behind.
    The display may still sleep, and so does a laptop whose lid is closed.
    """

    def __init__(self) -> None:
        self._caffeinate: subprocess.Popen[bytes] | None = None
        self._is_possible = macos_version() is not None

    def hold(self) -> None:
        if self._caffeinate or not self._is_possible:
            return
        try:
            # Its own group keeps Ctrl-C from it, which in the chat only ends an answer.
            self._caffeinate = subprocess.Popen(
                ["caffeinate", "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL, process_group=0
            )
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN):  # the next request tries again
                return
            self._is_possible = False
            logger.warning("The Mac may sleep during work: %s. Put /usr/bin on PATH.", error)

    def release(self) -> None:
        if self._caffeinate:
            self._caffeinate.kill()
            self._caffeinate.wait()
            self._caffeinate = None

    def __enter__(self) -> Self:
        self.hold()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()
