"""Remembers the requests that were refused for killing the engine, because clients retry after a 500."""

import time
from dataclasses import replace

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.request import Request, packed

_MEMORY_SECONDS = 600


def _hash(request: Request) -> int:
    return hash((packed(request.prompt).tobytes(), replace(request, prompt=(), generated=())))


class Culprits:
    def __init__(self) -> None:
        self._verdicts: dict[int, tuple[float, str]] = {}
        """By the request's hash: until when, and the message."""

    def add(self, request: Request, message: str) -> None:
        self._verdicts[_hash(request)] = (time.monotonic() + _MEMORY_SECONDS, message)

    def check(self, request: Request) -> None:
        now = time.monotonic()
        self._verdicts = {key: verdict for key, verdict in self._verdicts.items() if verdict[0] > now}
        if self._verdicts and (verdict := self._verdicts.get(_hash(request))):
            raise RequestFailedError(verdict[1])
