"""Sends log lines to the terminal, or to a file while the chat has the terminal."""

import contextlib
import io
import logging
import logging.handlers
import os
import re
import select
import sys
import threading
from collections import deque
from pathlib import Path
from typing import TextIO

from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable
from mlxserve.core.units import MIB

_LOG_FILE_BYTES = 8 * MIB
# Room for a burst of some 10,000 requests' lines.
_QUEUE_CHARS = 2 * MIB
_FLUSH_SECONDS = 2
_WARNING = {"levelno": logging.WARNING, "levelname": "WARNING"}
_LINE_START = re.compile(rb"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d \S")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{when} {level}{printable(super().format(record).rstrip())}"


def write_line(text: str, stream: TextIO) -> None:
    """Write past the stream's buffer, which Python would wait to flush at exit if the terminal is paused."""
    if stream not in (sys.__stdout__, sys.__stderr__):
        print(text, file=stream, flush=True)
        return
    data = f"{text}\n".encode(stream.encoding, "backslashreplace")
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:  # another program has made the terminal non-blocking
            select.select([], [stream], [])


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps the stream to print above itself.
        if stream := sys.stderr:
            with contextlib.suppress(OSError):
                write_line(self.format(record), stream)


class _BackgroundHandler(logging.Handler):
    """Hands lines to a thread, so that a paused terminal, a full pipe or a slow disk holds up nobody else.

    Lines that find the queue full are dropped, and a line in their place says how many.
    """

    def __init__(self, target: logging.Handler) -> None:
        super().__init__()
        self._target = target
        self._lines: deque[str] = deque()
        self._queued_chars = self._lost_lines = 0
        self._is_closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception as error:  # `handleError` would write to the terminal
            line = f"A log line could not be formatted: {error!r}"
        with self._changed:
            if self._queued_chars + len(line) > _QUEUE_CHARS:
                self._lost_lines += 1
            else:
                self._queue_loss()
                self._queue(line)
            self._changed.notify_all()

    def wait_until_written(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._lines or self._lost_lines), _FLUSH_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        super().close()

    def _queue(self, line: str) -> None:
        self._lines.append(line)
        self._queued_chars += len(line)

    def _queue_loss(self) -> None:
        if self._lost_lines:
            text = f"{self._lost_lines} log lines were lost, because the log's reader did not keep up."
            self._queue(self.format(logging.makeLogRecord({"msg": text, **_WARNING})))
            self._lost_lines = 0

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._lost_lines or self._is_closed)
                if not self._lines:
                    self._queue_loss()
                if not self._lines:
                    return
                line = self._lines[0]
            # Not `handle`, which holds a lock that Python takes at exit.
            self._target.emit(logging.makeLogRecord({"msg": line}))
            with self._changed:
                self._queued_chars -= len(self._lines.popleft())
                self._changed.notify_all()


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


def log_to_terminal(*, in_background: bool = False) -> None:
    """Log to standard error. A server does so `in_background`; other commands keep their lines in order."""
    _install(_BackgroundHandler(_StderrHandler()) if in_background else _StderrHandler())


def flush() -> None:
    """Wait until the queued lines are written, but only briefly if nobody reads them."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, _BackgroundHandler):
            handler.wait_until_written()


def log_to_file(path: Path) -> bool:
    """Log to a file. If it cannot be written, return False and drop the lines, which would break the chat."""
    handler = _file_handler(path)
    _install(handler or logging.NullHandler())
    return handler is not None


def copy_to_file(path: Path) -> None:
    """Also write the log to a file, if it can be written."""
    if handler := _file_handler(path):
        handler.setFormatter(_Formatter())
        logging.getLogger().addHandler(handler)


def _file_handler(path: Path) -> logging.Handler | None:
    logging.raiseExceptions = False  # a full disk would otherwise be reported on the terminal
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _BackgroundHandler(_FileHandler(path, "a", _LOG_FILE_BYTES, 1, "utf-8"))
    except OSError:
        return None
