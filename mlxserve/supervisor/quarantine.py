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

# A request is cleared after this many tokens: one from its prefill, and one from a decode.
_ISOLATED_TOKENS = 2


def _hash(request: Request) -> int:
    return hash((packed(request.prompt).tobytes(), replace(request, prompt=(), generated=())))


class RefusedRequests:
    """Remembers for ten minutes each request that crashed the engine, so that a retry is refused at once."""

    def __init__(self) -> None:
        self._refusals: dict[int, tuple[float, str]] = {}
        """By the request's hash: until when, and the message."""

    def add(self, request: Request, message: str) -> None:
        self._refusals[_hash(request)] = (time.monotonic() + _MEMORY_SECONDS, message)

    def check(self, request: Request) -> None:
        now = time.monotonic()
        self._refusals = {key: refusal for key, refusal in self._refusals.items() if refusal[0] > now}
        if self._refusals and (refusal := self._refusals.get(_hash(request))):
            raise RequestFailedError(refusal[1])


class Quarantine:
    """Holds the requests that may have caused a crash, until each has run alone for a few tokens."""

    def __init__(self) -> None:
        self._cleared_at_tokens: dict[RequestState, int] = {}

    @property
    def isolated(self) -> RequestState | None:
        """The suspect that now runs alone, if there is one."""
        return next(iter(self._cleared_at_tokens), None)

    def has_passed(self, state: RequestState) -> bool:
        return state is self.isolated and len(state.generated) >= self._cleared_at_tokens[state]

    def release(self, state: RequestState) -> None:
        self._cleared_at_tokens.pop(state, None)

    def note_crash(
        self, stepping: Collection[RequestState], present: Collection[RequestState]
    ) -> RequestState | None:
        """Quarantine a crash's suspects, and return the culprit if it is now known.

        `stepping` are the requests of the last step, and `present` are all that the engine had.
        """
        # A second crash widens the search: a request can also do harm before its first step.
        suspects = stepping if stepping and not any(state.crashes for state in stepping) else present
        for state in suspects:
            state.crashes += 1
            self._cleared_at_tokens[state] = len(state.generated) + _ISOLATED_TOKENS
        return next((state for state in present if len(present) == 1 and state.crashes > 1), None)

    def reset_crashes(self, states: Collection[RequestState]) -> None:
        """Forget the crashes that a culprit explains. One that has yet to run alone stays a suspect."""
        for state in states:
            state.crashes = int(state in self._cleared_at_tokens)
