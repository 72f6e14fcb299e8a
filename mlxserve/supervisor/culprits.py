"""Remembers the requests that were refused for killing the engine, because clients retry after a 500."""

import time

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.request import Request

_MEMORY_SECONDS = 600


class Culprits:
    def __init__(self) -> None:
        self._verdicts: dict[int, tuple[float, str]] = {}
        """By the request's hash: until when, and the message."""

    def add(self, request: Request, message: str) -> None:
        self._verdicts[hash(request)] = (time.monotonic() + _MEMORY_SECONDS, message)

    def check(self, request: Request) -> None:
        now = time.monotonic()
        self._verdicts = {key: verdict for key, verdict in self._verdicts.items() if verdict[0] > now}
        if self._verdicts and (verdict := self._verdicts.get(hash(request))):
            raise RequestFailedError(verdict[1])
