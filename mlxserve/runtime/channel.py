"""The engine's end of the socket to the front process."""

import contextlib
import os
import select
import socket
import tempfile
from typing import IO

from mlxserve.core import wire
from mlxserve.core.units import KIB, MIB

_READ_BYTES = 64 * KIB
_MOST_UNSENT_BYTES = MIB
_LAST_WORDS_SECONDS = 5


class Channel:
    """Raises ConnectionError once the front process is gone, which ends this one.

    Sending never blocks. Behind a suspended front, an engine that stood still would hold its memory
    against every other; this one finishes its requests. What piles up beyond a small buffer waits in a
    temporary file, which has no name and is gone once it has been sent.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._decoder = wire.Decoder()
        self._unsent = bytearray()
        self._overflow: IO[bytes] | None = None
        self._overflow_start = self._overflow_end = 0

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, message: wire.FromEngine) -> None:
        data = wire.encode(message)
        is_full = self._overflow is not None or len(self._unsent) >= _MOST_UNSENT_BYTES
        if not (is_full and self._set_aside(data)):
            # Without a disk, memory is the lesser harm, since a lost message would corrupt a reply.
            while self._overflow:
                self._take_back()
            self._unsent += data
        self._push()

    def receive(self, timeout_seconds: float | None) -> list[object]:
        """Every message that has arrived, waiting this long for a first. None waits until there is one."""
        messages: list[object] = []
        while True:
            writers = [self._connection] if self._unsent else []
            readable, writable, _ = select.select(
                [self._connection], writers, [], 0 if messages else timeout_seconds
            )
            if writable:
                self._push()
            if readable:
                if not (data := self._connection.recv(_READ_BYTES)):
                    raise ConnectionResetError
                messages += self._decoder.feed(data)
            elif not writable:
                return messages

    def close(self) -> None:
        self._connection.settimeout(_LAST_WORDS_SECONDS)
        with self._connection, contextlib.suppress(OSError):
            self._connection.sendall(self._unsent)
            while self._overflow:
                self._unsent.clear()
                self._take_back()
                self._connection.sendall(self._unsent)

    def _push(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self._connection.send(self._unsent)]
        if self._overflow and not self._unsent:
            self._take_back()

    def _set_aside(self, data: bytes) -> bool:
        try:
            self._overflow = self._overflow or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            is_written = os.pwrite(self._overflow.fileno(), data, self._overflow_end) == len(data)
        except OSError:
            return False
        self._overflow_end += len(data) * is_written
        return is_written

    def _take_back(self) -> None:
        assert self._overflow is not None
        size_bytes = min(self._overflow_end - self._overflow_start, _MOST_UNSENT_BYTES)
        self._unsent += os.pread(self._overflow.fileno(), size_bytes, self._overflow_start)
        self._overflow_start += size_bytes
        if self._overflow_start == self._overflow_end:
            self._overflow.close()
            self._overflow, self._overflow_start, self._overflow_end = None, 0, 0
