"""Lets the server stop, pause and charge a thread that renders and tokenises for a request.

Python cannot interrupt a thread, so the work calls `check` every few milliseconds. A context variable
carries the request's `RequestWork` there, since the calls between include a template's own code.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

UNASKED_BYTES = 256 << 10
"""Work takes this much memory without asking, so that a small request never has to."""


class WorkCancelled(BaseException):
    """Nobody waits for the result. Like asyncio's own, it passes the handlers of a template's errors."""


@dataclass(slots=True)
class RequestWork:
    """What a thread does for one request. What its functions raise ends the work, and reaches its caller."""

    cache_scope: str | None = None
    """Only work with the same scope reuses the tokens of earlier prompts. None reuses none."""
    pause: Callable[[], None] | None = None
    """Called at each check. It may block the thread, so that smaller requests go first."""
    hold: Callable[[int], None] | None = None
    """Called with the bytes that the work needs in all, before it takes them. The number only rises."""
    is_cancelled: bool = False
    needed_bytes: int = 0
    held_bytes: int = UNASKED_BYTES


current_work: ContextVar[RequestWork | None] = ContextVar("current_work", default=None)


def check() -> None:
    """Give way to other work if asked to, and raise WorkCancelled if this work is no longer wanted."""
    if (work := current_work.get()) is None:
        return
    if work.pause and not work.is_cancelled:
        work.pause()
    if work.is_cancelled:
        raise WorkCancelled


def reserve(size_bytes: int) -> None:
    """Add to the memory that the work needs, until the enclosing `scratch` block or else the work ends."""
    if (work := current_work.get()) is None or work.hold is None:
        return
    work.needed_bytes += size_bytes
    if work.needed_bytes > work.held_bytes:
        wanted_bytes = work.needed_bytes + UNASKED_BYTES
        work.hold(wanted_bytes)
        work.held_bytes = wanted_bytes


@contextlib.contextmanager
def scratch(size_bytes: int = 0) -> Iterator[None]:
    """Reserve memory for a block. It can be used again afterwards, with all that the block reserved."""
    work = current_work.get() or RequestWork()
    before_bytes = work.needed_bytes
    try:
        reserve(size_bytes)
        yield
    finally:
        work.needed_bytes = before_bytes
