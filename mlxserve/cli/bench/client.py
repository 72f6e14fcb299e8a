"""Sends the benchmark's requests with the least work a token, since it may share cores with the server.

A stream's thread only reads lines and notes the time. They are parsed when the timing is over.
"""

import contextlib
import http.client
import json
import posixpath
import socket
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from mlxserve.cli.bench.reply import Reply, TimedLine, TokenArrivals, error_message, read_reply
from mlxserve.core.errors import UserError
from mlxserve.launcher.client import api_root
from mlxserve.launcher.settings.keys import API_KEY_VARIABLE, ClientKey

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.02
_ERROR_BYTES = 2**16
_JSON_HEADERS = {"Content-Type": "application/json"}
clock: Callable[[], float] = time.perf_counter


class RefusedError(UserError):
    """The server will not take this request, though it may take another."""


class _KeyWantedError(Exception):
    """The request went without the key, which the server has now asked for. It is to be sent again."""


class TimedClient:
    """Every failure is a UserError that says what to do."""

    def __init__(self, typed_url: str, api_key: str | None, timeout_seconds: float) -> None:
        self._root = api_root(typed_url)
        self.url = str(self._root.copy_with(userinfo=b""))
        self.timeout_seconds = timeout_seconds
        self._key = ClientKey(api_key, self._root.host)

    def get(self, path: str) -> bytes:
        try:
            with self.explained(), contextlib.closing(self.connect()) as connection:
                return self.send(connection, path, None).read()
        except _KeyWantedError:
            return self.get(path)

    def connect(self) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._root.scheme == "https" else http.client.HTTPConnection
        try:
            connection = kind(self._root.host, self._root.port or kind.default_port, timeout=_CONNECT_SECONDS)
            connection.connect()
        except (OSError, UnicodeError, http.client.InvalidURL) as error:
            raise UserError(f"Cannot reach {self.url} ({error}). Start the server, or check --url.") from None
        return connection

    def send(
        self, connection: http.client.HTTPConnection, path: str, body: bytes | None
    ) -> http.client.HTTPResponse:
        target = posixpath.normpath(f"{self._root.raw_path.decode()}/{path}")
        sent = self._key.headers()
        connection.request("GET" if body is None else "POST", target, body, _JSON_HEADERS | sent)
        response = connection.getresponse()
        if response.status == HTTPStatus.UNAUTHORIZED and not sent and self._key.note_asked():
            raise _KeyWantedError
        if response.status == HTTPStatus.OK:
            return response
        said: Any = response.read(_ERROR_BYTES).decode(errors="replace")
        with contextlib.suppress(ValueError):
            said = json.loads(said)
        message = f"{self.url}/{path} answered {response.status}: {error_message(said)}."
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise UserError(f"{message} Give its key with --api-key or {API_KEY_VARIABLE}.")
        if response.status == HTTPStatus.FORBIDDEN:
            raise UserError(f"{message} If it needs a key, give it with --api-key.")
        if response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500:
            raise UserError(f"{message} Look at the server's log.")
        raise RefusedError(message)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise UserError(f"{self.url} does not answer. Look at the server's log.") from None
        except (OSError, http.client.HTTPException):
            raise UserError(
                f"The connection to {self.url} broke. Check --url and the server's log."
            ) from None


class Stream:
    """One request, sent at once. Leaving the `with` closes the connection, which stops the server's work."""

    def __init__(self, endpoint: TimedClient, path: str, fields: dict[str, Any]) -> None:
        self._endpoint = endpoint
        self._lines: list[TimedLine] = []
        self._error: UserError | None = None
        self._sent_at = 0.0
        self._deadline = time.monotonic() + endpoint.timeout_seconds
        self._connect()
        self._thread = threading.Thread(
            target=self._read, args=(path, json.dumps(fields).encode()), daemon=True
        )
        self._thread.start()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> None:
        self._connection = self._endpoint.connect()
        # The connection forgets its socket when the server says that it will close it.
        self._socket: socket.socket = self._connection.sock
        self._socket.settimeout(None)

    def _read(self, path: str, body: bytes) -> None:
        try:
            try:
                self._exchange(path, body)
            except _KeyWantedError:
                self._connect()
                self._exchange(path, body)
        except UserError as error:
            self._error = error

    def _exchange(self, path: str, body: bytes) -> None:
        with self._endpoint.explained(), contextlib.closing(self._connection):
            self._sent_at = clock()
            with self._endpoint.send(self._connection, path, body) as response:
                for line in response:
                    if line.startswith(b"data:"):
                        self._lines.append((clock(), line[5:]))
                        if line[5:].strip() == b"[DONE]":
                            break

    def _has_ended(self, wait_seconds: float) -> bool:
        self._thread.join(wait_seconds)
        if self._error:
            raise self._error
        if self._thread.is_alive() and time.monotonic() >= self._deadline:
            seconds = self._endpoint.timeout_seconds
            raise UserError(f"A request took over {seconds:g} s. Raise --timeout, or use smaller sizes.")
        return not self._thread.is_alive()

    def reply(self) -> Reply:
        self.wait()
        return read_reply(self._sent_at, self._lines)

    def wait(self) -> None:
        while not self._has_ended(max(0, self._deadline - time.monotonic())):
            pass

    def has_begun(self) -> bool:
        """Whether an event has come. Nothing is parsed, so many streams can be asked often."""
        return self._has_ended(0) or bool(self._lines)

    def has_ended(self) -> bool:
        return self._has_ended(0)

    def arrivals_so_far(self) -> list[float]:
        """Return when tokens have come. Raises the request's error, if it has failed."""
        self._has_ended(0)
        return TokenArrivals(self._lines[:]).arrivals

    def arrivals_until(self, enough: Callable[[list[float]], bool]) -> list[float]:
        """Return when tokens have come, once that is `enough` or the stream has ended."""
        while True:
            has_ended = self._has_ended(_POLL_SECONDS)
            arrivals = TokenArrivals(self._lines[:]).arrivals
            if has_ended or enough(arrivals):
                return arrivals
