"""Records who sent each HTTP request, and what was done for it."""

import itertools
import time
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.requests import Request

from mlxserve.core.request import Output

NO_CLIENT = "-"
"""How logs and metrics show a request without a valid key. No key can have this name."""
ID_HEADER = "X-Request-Id"
_MAX_ID_CHARS = 128
_SCOPE_KEY = "mlxserve.record"
_numbers = itertools.count(1)


@dataclass(slots=True)
class RequestRecord:
    """One HTTP request's client, model, counts and times. It holds no text, and its size is fixed."""

    id: str
    began_at: float
    client: str = ""
    """The name of the request's API key, or empty on a server without keys."""
    cache_scope: str = field(default="", repr=False)
    """Only requests with the same scope share cached prompts and stored responses."""
    number: int = field(default_factory=_numbers.__next__)
    model: str = ""
    sent_status: int = 0
    """That of the response's first line, once it has gone out."""
    failure_status: int = 0
    failure_code: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    read_load_seconds: Callable[[], float] = float
    """Returns how long its model has spent loading since it came."""
    queue_seconds: float = 0
    """This and the next two are the longest of any of the request's sequences."""
    prefill_seconds: float = 0
    decode_seconds: float = 0

    @property
    def status(self) -> int:
        """How the request ended, which for a stream may differ from how it began."""
        return self.failure_status or self.sent_status

    def log_line(self, method: str, route: str) -> str:
        line = (
            f"id={_word(self.id)} client={self.client or NO_CLIENT} method={method} route={route} "
            f"model={_word(self.model) or '-'} status={self.status} prompt_tokens={self.prompt_tokens} "
            f"cached_tokens={self.cached_tokens} generated_tokens={self.generated_tokens} "
            f"load={self.read_load_seconds():.3f} queue={self.queue_seconds:.3f} "
            f"prefill={self.prefill_seconds:.3f} decode={self.decode_seconds:.3f} "
            f"total={time.monotonic() - self.began_at:.3f}"
        )
        if self.failure_code:
            line += f" error={self.failure_code}"
        if self.sent_status not in (0, self.status):
            line += f" sent={self.sent_status}"
        return line


current_record: ContextVar[RequestRecord] = ContextVar("current_record")
"""The record of the request that this task, or the task that created it, serves."""


def record_of(request: Request) -> RequestRecord:
    """Return the request's record, which the first call creates."""
    record: RequestRecord | None = request.scope.get(_SCOPE_KEY)
    if record is None:
        given = request.headers.get(ID_HEADER, "").strip()
        is_fit = 0 < len(given) <= _MAX_ID_CHARS and given.isascii() and given.isprintable()
        record = request.scope[_SCOPE_KEY] = RequestRecord(
            given if is_fit else uuid.uuid4().hex, time.monotonic()
        )
    return record


def note_failure(status: int, code: str | None) -> None:
    """Note the error that ends the current request. Its message is not kept, as it may quote the prompt."""
    if record := current_record.get(None):
        record.failure_status, record.failure_code = status, code


def _word(text: str) -> str:
    """Escape text as in a URL, so that it can pass for neither another field nor another line."""
    return quote(text, safe="/:@+,", errors="backslashreplace")


@dataclass(slots=True)
class Trace:
    """One sequence of the request that `record` describes. Its times are the monotonic clock's."""

    id: int
    record: RequestRecord
    model: str
    prompt_tokens: int
    max_tokens: int
    queued_at: float
    loading_seconds: float
    """How long its request had waited for a load by then."""
    is_copy: bool
    """An earlier choice has the same prompt, which the request's counts take only once."""
    prefilled_tokens: int | None = None
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    outcome: str = "cancelled"
    """Whoever reads the reply sets its finish reason here."""

    @property
    def arrived_at(self) -> float:
        return self.record.began_at

    def note_prefill(self, tokens: int) -> None:
        """The time of admission is a chunk too late, until the first token brings the engine's own."""
        self.prefilled_tokens, self.admitted_at = tokens, self.admitted_at or time.monotonic()

    def note(self, output: Output) -> float:
        """Return the seconds since the token before, or for the first since the request arrived."""
        now = time.monotonic()
        if not self.generated_tokens:
            self.admitted_at = max(now - output.prefill_seconds, self.queued_at)
            self.first_token_at, self.cached_tokens = now, output.cached_tokens
        waited_seconds = now - (self.last_token_at or self.arrived_at)
        self.last_token_at = now
        self.generated_tokens += 1
        return waited_seconds
