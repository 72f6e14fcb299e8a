"""The engine's end of the socket to the front process."""

import contextlib
import select
import socket

from mlxserve.core import wire
from mlxserve.core.units import KIB

_READ_BYTES = 64 * KIB
_LAST_WORDS_SECONDS = 5


class Channel:
    """Raises ConnectionError once the front process is gone, which ends this one.

    Sending never blocks. Behind a suspended front, an engine that stood still would hold its memory
    against every other; this one finishes its requests, whose lengths bound what piles up here.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._decoder = wire.Decoder()
        self._unsent = bytearray()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, message: wire.FromEngine) -> None:
        self._unsent += wire.encode(message)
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

    def _push(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self._connection.send(self._unsent)]
