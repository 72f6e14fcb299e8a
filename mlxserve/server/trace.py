"""The course of one sequence, as sizes and times. No text is kept."""

import time
from dataclasses import dataclass

from mlxserve.core.request import Output
from mlxserve.server.record import RequestRecord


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
    """How long its model had spent loading by then."""
    is_copy: bool
    """An earlier choice has the same prompt, which the request's counts take only once."""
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

    def note(self, output: Output) -> float:
        """Returns the seconds since the token before, or for the first since the request arrived."""
        now = time.monotonic()
        if not self.generated_tokens:
            self.admitted_at = max(now - output.prefill_seconds, self.queued_at)
            self.first_token_at, self.cached_tokens = now, output.cached_tokens
        waited_seconds = now - (self.last_token_at or self.arrived_at)
        self.last_token_at = now
        self.generated_tokens += 1
        return waited_seconds
