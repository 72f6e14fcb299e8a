"""Finds and remembers the request that kills engines, so that its neighbours are not refused for it.

A crash points at every request of its step. The next engine runs these alone, one after another, each from
where it was. One that brings the engine down again, with no other to share the blame, is the culprit.
"""

import time
from collections.abc import Collection
from dataclasses import replace

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.request import Request, packed
from mlxserve.supervisor.request_state import RequestState

_MEMORY_SECONDS = 600

# One comes of reading the prompt, and one of a step that decodes.
_TRIAL_TOKENS = 2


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


class Suspects:
    def __init__(self) -> None:
        self._cleared_at_tokens: dict[RequestState, int] = {}

    @property
    def on_trial(self) -> RequestState | None:
        """No other request may run meanwhile."""
        return next(iter(self._cleared_at_tokens), None)

    def has_passed(self, ticket: RequestState) -> bool:
        return ticket is self.on_trial and len(ticket.generated) >= self._cleared_at_tokens[ticket]

    def release(self, ticket: RequestState) -> None:
        self._cleared_at_tokens.pop(ticket, None)

    def accuse(
        self, stepping: Collection[RequestState], present: Collection[RequestState]
    ) -> RequestState | None:
        """After a crash. `present` are all that the engine had. Returns the culprit, if it is now known."""
        # A second crash widens the search: a request can also do harm before its first step.
        accused = stepping if stepping and not any(ticket.crashes for ticket in stepping) else present
        for ticket in accused:
            ticket.crashes += 1
            self._cleared_at_tokens[ticket] = len(ticket.generated) + _TRIAL_TOKENS
        return next((ticket for ticket in present if len(present) == 1 and ticket.crashes > 1), None)

    def pardon(self, tickets: Collection[RequestState]) -> None:
        """The crashes so far are explained, though one that awaits its trial may be a culprit too."""
        for ticket in tickets:
            ticket.crashes = int(ticket in self._cleared_at_tokens)
