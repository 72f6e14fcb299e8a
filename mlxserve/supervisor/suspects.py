"""Finds the request that kills engines, so that its neighbours are not refused with it.

A crash points at every request of its step. The next engine runs these alone, one after another, each from
where it was. One that brings the engine down again, with no other to share the blame, is the culprit.
"""

from collections.abc import Collection

from mlxserve.supervisor.ticket import Ticket

# One comes of reading the prompt, and one of a step that decodes.
_TRIAL_TOKENS = 2


class Suspects:
    def __init__(self) -> None:
        self._cleared_at_tokens: dict[Ticket, int] = {}

    @property
    def on_trial(self) -> Ticket | None:
        """No other request may run meanwhile."""
        return next(iter(self._cleared_at_tokens), None)

    def has_passed(self, ticket: Ticket) -> bool:
        return ticket is self.on_trial and len(ticket.generated) >= self._cleared_at_tokens[ticket]

    def release(self, ticket: Ticket) -> None:
        self._cleared_at_tokens.pop(ticket, None)

    def accuse(self, stepping: Collection[Ticket], present: Collection[Ticket]) -> Ticket | None:
        """After a crash. `present` are all that the engine had. Returns the culprit, if it is now known."""
        # A second crash widens the search: a request can also do harm before its first step.
        accused = stepping if stepping and not any(ticket.crashes for ticket in stepping) else present
        for ticket in accused:
            ticket.crashes += 1
            self._cleared_at_tokens[ticket] = len(ticket.generated) + _TRIAL_TOKENS
        return next((ticket for ticket in present if len(present) == 1 and ticket.crashes > 1), None)

    def pardon(self, tickets: Collection[Ticket]) -> None:
        """The crashes so far are explained, though one that awaits its trial may be a culprit too."""
        for ticket in tickets:
            ticket.crashes = int(ticket in self._cleared_at_tokens)
