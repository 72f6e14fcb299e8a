"""The course of one sequence, as sizes and times. No text is kept."""

import time
from dataclasses import dataclass

from mlxserve.core.request import Output


@dataclass(slots=True)
class Trace:
    """Its times are seconds since 1970."""

    id: int
    model: str
    prompt_tokens: int
    max_tokens: int
    arrived_at: float
    queued_at: float
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    outcome: str = "cancelled"
    """Whoever reads the reply sets its finish reason here."""

    def note(self, output: Output) -> float:
        """Returns the seconds since the token before, or for the first since the request arrived."""
        now = time.time()
        if not self.generated_tokens:
            self.admitted_at = max(output.admitted_at, self.queued_at)
            self.first_token_at, self.cached_tokens = now, output.cached_tokens
        waited_seconds = max(now - (self.last_token_at or self.arrived_at), 0)
        self.last_token_at = now
        self.generated_tokens += 1
        return waited_seconds
