"""Connects rank 0 and a worker, once both have shown that they know the secret.

Each side sends a random challenge and answers the other's. Every frame then carries an HMAC of its
number and contents, under a key for that connection and direction, so none can be forged or replayed.
"""

import contextlib
import hmac
import os
import queue
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from mlxserve.core.units import KIB, MIB
from mlxserve.runtime.device import unwire_now
from mlxserve.runtime.ranks.messages import Dismissal, Heartbeat, RankMessage, decode, encode

_GREETING = b"mlxserve ranks 1"
_DIGEST, _DIGEST_BYTES = "sha256", 32
_LENGTH = struct.Struct("<I")
_MOST_FRAME_BYTES = 64 * MIB
_READ_BYTES = 64 * KIB
_HANDSHAKE_SECONDS = 3
_SEND_SECONDS = 30

BEAT_SECONDS = 0.5
# Loading holds Python's lock for longer than serving ever does.
_LOADING_TIMEOUT_SECONDS = 20

_ending = threading.Lock()


class StrangerError(ConnectionError):
    """The other side does not know the secret, or does not speak as we do."""


class _Signer:
    """Signs the frames of one direction, each with its number."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._frames = 0

    def __call__(self, body: bytes) -> bytes:
        self._frames += 1
        return hmac.digest(self._key, self._frames.to_bytes(8, "little") + body, _DIGEST)


class Link:
    """Carries signed messages. Any thread may send, and one at a time may receive. Failures are OSErrors."""

    def __init__(self, connection: socket.socket, secret: str, is_leader: bool) -> None:
        self._connection = connection
        self._received = bytearray()
        self._sending = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A worker may have to wait while rank 0 deals with others.
        connection.settimeout(_HANDSHAKE_SECONDS if is_leader else _SEND_SECONDS)
        ours = secrets.token_bytes(_DIGEST_BYTES)
        connection.sendall(_GREETING + ours)
        greeting = self._read_exactly(len(_GREETING) + _DIGEST_BYTES)
        if not greeting.startswith(_GREETING):
            raise StrangerError("it is not a rank of mlxserve")
        theirs = greeting.removeprefix(_GREETING)
        challenges = ours + theirs if is_leader else theirs + ours
        key = secret.encode(errors="surrogateescape")
        down, up = (_Signer(hmac.digest(key, way + challenges, _DIGEST)) for way in (b"down", b"up"))
        self._sign, self._expect = (down, up) if is_leader else (up, down)
        # The worker goes first, so that a stranger gets nothing from rank 0 to try guesses against.
        if not is_leader:
            connection.sendall(self._sign(b""))
        is_known = hmac.compare_digest(self._read_exactly(_DIGEST_BYTES), self._expect(b""))
        if is_leader:
            connection.sendall(self._sign(b"") if is_known else bytes(_DIGEST_BYTES))
        if not is_known:
            raise StrangerError("it has another secret")
        connection.settimeout(_SEND_SECONDS)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: RankMessage) -> None:
        body = encode(message)
        with self._sending:
            self._connection.sendall(_LENGTH.pack(len(body)) + self._sign(body) + body)

    def receive(self) -> list[RankMessage]:
        """Reads once, and returns the messages that this completes."""
        self._received += self._read(_READ_BYTES)
        messages, head_bytes = [], _LENGTH.size + _DIGEST_BYTES
        while len(self._received) >= head_bytes:
            if (end := head_bytes + _LENGTH.unpack_from(self._received)[0]) > _MOST_FRAME_BYTES:
                raise StrangerError("it sent a message that is too long")
            if len(self._received) < end:
                break
            signature, body = self._received[_LENGTH.size : head_bytes], bytes(self._received[head_bytes:end])
            del self._received[:end]
            if not hmac.compare_digest(signature, self._expect(body)):
                raise StrangerError("a message was changed on its way")
            try:
                messages.append(decode(body))
            except ValueError:
                raise StrangerError("it sent a message that this version does not know") from None
        return messages

    def close(self) -> None:
        self._connection.close()

    def _read_exactly(self, size_bytes: int) -> bytes:
        data = b""
        while len(data) < size_bytes:
            data += self._read(size_bytes - len(data))
        return data

    def _read(self, most_bytes: int) -> bytes:
        if not (data := self._connection.recv(most_bytes)):
            raise ConnectionResetError("its connection closed")
        return data


def end_process(words: str, status: int) -> NoReturn:
    """Exits from any thread, whatever the main one is stuck in. Only the first caller's words show."""
    _ending.acquire()
    with contextlib.suppress(OSError):
        errors, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)  # MLX's threads complain of a lost rank too
        os.dup2(nowhere, 2)
        os.write(errors, f"\n{words}\n".encode(errors="replace"))
    try:
        unwire_now()
    finally:
        os._exit(status)


class Peer:
    """Exchanges heartbeats over a link, queues other messages, and reports when the other side is gone."""

    def __init__(
        self,
        link: Link,
        collectives: Callable[[], int],
        on_lost: Callable[[str], None],
        on_dismissal: Callable[[Dismissal], None],
    ) -> None:
        """One of the last two is called, once, on another thread."""
        self.inbox: queue.SimpleQueue[RankMessage] = queue.SimpleQueue()
        self.heartbeat = Heartbeat(0, 0)
        """The latest that it has sent."""
        self.timeout_seconds: float = _LOADING_TIMEOUT_SECONDS
        """It counts as lost once it has sent nothing for this long."""
        self._link = link
        self._collectives = collectives
        self._on_lost, self._on_dismissal = on_lost, on_dismissal
        self._is_over = False
        for work in (self._listen, self._beat):
            threading.Thread(target=work, name="peer", daemon=True).start()

    def send(self, message: RankMessage) -> None:
        # The listening thread notices too, and knows better why.
        with contextlib.suppress(OSError):
            self._link.send(message)

    def dismiss(self, reason: str | None = None) -> None:
        self._is_over = True
        self.send(Dismissal(reason))

    def _beat(self) -> None:
        while not self._is_over:
            self.send(Heartbeat(self._collectives(), time.process_time()))
            time.sleep(BEAT_SECONDS)

    def _listen(self) -> None:
        try:
            dismissal = self._read_until_dismissed()
        except OSError as error:
            if not self._is_over:
                self._on_lost("its connection closed" if error.errno else str(error))
        else:
            self._on_dismissal(dismissal)

    def _read_until_dismissed(self) -> Dismissal:
        # Counted wait by wait, so that time in which this side was suspended or asleep does not count.
        silent_seconds = 0.0
        while silent_seconds < self.timeout_seconds:
            silent_seconds += BEAT_SECONDS
            if not select.select([self._link], [], [], BEAT_SECONDS)[0]:
                continue
            silent_seconds = 0
            for message in self._link.receive():
                if isinstance(message, Dismissal):
                    return message
                if isinstance(message, Heartbeat):
                    self.heartbeat = message
                else:
                    self.inbox.put(message)
        raise TimeoutError(f"it was silent for {silent_seconds:.0f} s, so it is suspended or cut off")
