"""Where log lines go: the terminal, or a file while the chat has the terminal."""

import io
import logging
import logging.handlers
import os
import re
import sys
from pathlib import Path

from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_FILE_BYTES = 8 * MIB
_LINE_START = re.compile(rb"\d\d:\d\d:\d\d \S")


def printable(text: str) -> str:
    """Names from files and command lines must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(super().format(record).rstrip())}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, because a progress bar swaps the stream to print above itself.
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


class _FileHandler(logging.handlers.RotatingFileHandler):
    """Keeps one old file, as FILE.1. Only their owner can read the files that it makes."""

    def _open(self) -> io.TextIOWrapper:
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        return open(descriptor, "a", encoding="utf-8")

    def doRollover(self) -> None:
        if self.stream and _holds_something_else(f"{self.baseFilename}.1"):
            self.stream.truncate(0)  # our old lines go, rather than a file that has since taken that name
        else:
            super().doRollover()


def _holds_something_else(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(64)
    except OSError:
        return True
    return bool(start) and not _LINE_START.match(start)


def check_log_file(path: Path) -> None:
    """Refuses a path where rotating the log would, in time, delete something that is not our log."""
    for name in (str(path), f"{path}.1"):
        if _holds_something_else(name):
            raise UserError(
                f"{name} exists and is not a log of mlxserve, so it was left alone. Rotating the log would "
                "delete it. Give --log-file another path."
            )


def _install(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("mlxserve").setLevel(
        logging.DEBUG if os.environ.get("MLXSERVE_DEBUG") else logging.INFO
    )


def log_to_terminal() -> None:
    _install(_StderrHandler())


def log_to_file(path: Path) -> bool:
    """False if the file cannot be written; logs are then dropped rather than break into the chat."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _install(_FileHandler(path, "a", _LOG_FILE_BYTES, 1, "utf-8"))
    except OSError:
        _install(logging.NullHandler())
        return False
    logging.raiseExceptions = False  # a full disk would otherwise be reported on the terminal
    return True
