"""Lets the event loop stop or pause a thread that renders and tokenises for a request.

Python cannot interrupt a thread, so the work calls `check` every few milliseconds. A context variable
carries the request's `Work` there, since the calls between include a template's own code.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


class WorkCancelled(BaseException):
    """Nobody waits for the result. Like asyncio's own, it passes the handlers of a template's errors."""


@dataclass(slots=True)
class Work:
    """What a thread does for one request."""

    cache_scope: str | None = None
    """Only work with the same scope reuses the tokens of earlier prompts. None reuses none."""
    pause: Callable[[], None] | None = None
    """Called at each check. It may block the thread, so that smaller requests go first."""
    is_cancelled: bool = False


current_work: ContextVar[Work | None] = ContextVar("current_work", default=None)


def check() -> None:
    """Give way to other work if asked to, and raise WorkCancelled if this work is no longer wanted."""
    if (work := current_work.get()) is None:
        return
    if work.pause and not work.is_cancelled:
        work.pause()
    if work.is_cancelled:
        raise WorkCancelled
