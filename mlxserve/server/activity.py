"""Follows every sequence that a client waits for, for /status and /metrics."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from mlxserve.core.request import Output, Request
from mlxserve.server.request_metrics import RequestMetrics
from mlxserve.server.trace import Trace

_RECENT_SEQUENCES = 100


class Activity:
    def __init__(self, metrics: Mapping[str, RequestMetrics]) -> None:
        """`metrics` is by model name."""
        self._metrics = metrics
        self._ids = itertools.count(1)
        self.began_at = time.monotonic()
        self.open: dict[int, Trace] = {}
        """By id, oldest first."""
        self.first_token_seconds: deque[float] = deque(maxlen=_RECENT_SEQUENCES)
        self.first_token_seconds_by_model = {name: self.first_token_seconds.copy() for name in metrics}

    @contextlib.contextmanager
    def follow(self, model: str, request: Request, arrived_at: float) -> Iterator[Trace]:
        trace = Trace(
            next(self._ids), model, len(request.prompt), request.max_tokens, arrived_at, time.time()
        )
        self.open[trace.id] = trace
        try:
            yield trace
        except Exception:
            trace.outcome = "error"
            raise
        finally:
            del self.open[trace.id]
            self._metrics[model].note_end(trace)

    def note_token(self, trace: Trace, output: Output) -> None:
        waited_seconds = trace.note(output)
        if trace.generated_tokens > 1:
            self._metrics[trace.model].note_later_token(waited_seconds)
            return
        self._metrics[trace.model].note_first_token(waited_seconds)
        self.first_token_seconds.append(waited_seconds)
        self.first_token_seconds_by_model[trace.model].append(waited_seconds)

    def note_choices(self, model: str, lengths: Sequence[int], choices_per_prompt: int) -> None:
        """`lengths` are those of a finished request's choices, with each prompt's adjacent."""
        for start in range(0, len(lengths), choices_per_prompt):
            self._metrics[model].note_choices(lengths[start : start + choices_per_prompt])
