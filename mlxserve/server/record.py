"""What is known about each HTTP request: who sent it, and what was done for it."""

import itertools
from dataclasses import dataclass, field

from starlette.requests import Request

from mlxserve.server.trace import Trace

_numbers = itertools.count(1)


@dataclass(slots=True)
class RequestRecord:
    """One HTTP request's client, model and sequences. It holds none of the request's text."""

    client: str = ""
    """The name of the request's API key, or empty on a server without keys."""
    cache_scope: str = ""
    """Only requests with the same scope share cached prompts and stored responses."""
    number: int = field(default_factory=_numbers.__next__)
    model: str = ""
    traces: list[Trace] = field(default_factory=list)


def record_of(request: Request) -> RequestRecord:
    """Return the request's record, which the first call creates."""
    record: RequestRecord = request.scope.setdefault("mlxserve.record", RequestRecord())
    return record
