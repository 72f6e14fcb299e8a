"""Follows every sequence that a client waits for, for the log, /status and /metrics."""

import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mlxserve.core.request import Output
from mlxserve.core.request import Request as EngineRequest
from mlxserve.server.model import ModelVersion
from mlxserve.server.monitoring.record import NO_CLIENT, RequestRecord, Trace, current_record
from mlxserve.server.monitoring.request_metrics import RequestMetrics

_RECENT_SEQUENCES = 100
_LISTED_SEQUENCES = 50


@dataclass(slots=True)
class ClientCounts:
    """What one key has asked of the server since it started."""

    open_requests: int = 0
    requests_total: int = 0
    refusals_total: int = 0
    prompt_tokens_total: int = 0
    cached_tokens_total: int = 0
    generated_tokens_total: int = 0


class ActivityTracker:
    """Tracks the open sequences and each client's counts. It is used from the event loop only."""

    def __init__(self, metrics: Callable[[str], RequestMetrics], clients: Sequence[str]) -> None:
        """`metrics` takes a model's name, and `clients` are the names of the keys."""
        self._metrics = metrics
        self._ids = itertools.count(1)
        self.began_at = time.monotonic()
        self.open: dict[int, Trace] = {}
        """By id, oldest first."""
        self.clients = defaultdict(ClientCounts, {name: ClientCounts() for name in (*clients, NO_CLIENT)})
        self.first_token_seconds: deque[float] = deque(maxlen=_RECENT_SEQUENCES)
        self.first_token_seconds_by_model: dict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_SEQUENCES)
        )
        self._finished: deque[dict[str, Any]] = deque(maxlen=_LISTED_SEQUENCES)

    def counts_of(self, record: RequestRecord) -> ClientCounts:
        return self.clients[record.client or NO_CLIENT]

    @contextlib.contextmanager
    def follow(
        self, model: ModelVersion, request: EngineRequest, *, is_copy: bool = False
    ) -> Iterator[Trace]:
        """Follow a sequence of the current HTTP request. `is_copy` marks a prompt's later choices."""
        record, prompt_tokens = current_record.get(), len(request.prompt)
        trace = Trace(
            next(self._ids),
            record,
            model.name,
            prompt_tokens,
            request.max_tokens,
            time.monotonic(),
            record.read_load_seconds(),
            is_copy,
        )
        if not is_copy:
            record.prompt_tokens += prompt_tokens
            self.counts_of(record).prompt_tokens_total += prompt_tokens
        self.open[trace.id] = trace
        try:
            yield trace
        except Exception:
            trace.outcome = "error"
            raise
        finally:
            del self.open[trace.id]
            now = time.monotonic()
            if not trace.generated_tokens:
                self._note_queue(trace, trace.admitted_at or now)
            prefill_seconds = (trace.first_token_at or now) - (trace.admitted_at or now)
            record.prefill_seconds = max(record.prefill_seconds, prefill_seconds)
            record.decode_seconds = max(record.decode_seconds, trace.last_token_at - trace.first_token_at)
            self._metrics(model.name).note_end(trace)

    def note_finished(self, record: RequestRecord, route: str) -> None:
        """Keep the figures of a request for a model, for the list of the latest."""
        times = {
            "load_seconds": record.read_load_seconds(),
            "queue_seconds": record.queue_seconds,
            "prefill_seconds": record.prefill_seconds,
            "decode_seconds": record.decode_seconds,
            "total_seconds": time.monotonic() - record.began_at,
            "ended_at": time.time(),
        }
        self._finished.appendleft(
            {
                "id": record.number,
                "client": record.client or NO_CLIENT,
                "model": record.model,
                "route": route,
                "status": record.status,
                "prompt_tokens": record.prompt_tokens,
                "cached_tokens": record.cached_tokens,
                "generated_tokens": record.generated_tokens,
            }
            | {name: round(seconds, 3) for name, seconds in times.items()}
        )

    def note_token(self, trace: Trace, output: Output) -> None:
        waited_seconds, record = trace.note(output), trace.record
        counts = self.counts_of(record)
        if not output.embedding:
            record.generated_tokens += 1
            counts.generated_tokens_total += 1
        if trace.generated_tokens > 1:
            self._metrics(trace.model).note_later_token(waited_seconds)
            return
        if not trace.is_copy:
            record.cached_tokens += trace.cached_tokens
            counts.cached_tokens_total += trace.cached_tokens
        self._note_queue(trace, trace.admitted_at)
        self._metrics(trace.model).note_first_token(waited_seconds)
        self.first_token_seconds.append(waited_seconds)
        self.first_token_seconds_by_model[trace.model].append(waited_seconds)

    def _note_queue(self, trace: Trace, until: float) -> None:
        """Note a sequence's time in the queue, without the time in which its model loaded."""
        load_seconds = trace.record.read_load_seconds() - trace.loading_seconds
        trace.record.queue_seconds = max(trace.record.queue_seconds, until - trace.queued_at - load_seconds)

    def note_choices(self, model: str, lengths: Sequence[int], choices_per_prompt: int) -> None:
        """Note the lengths of a finished request's choices, in which each prompt's are adjacent."""
        for start in range(0, len(lengths), choices_per_prompt):
            self._metrics(model).note_choices(lengths[start : start + choices_per_prompt])

    def status(self) -> dict[str, Any]:
        """Return the `requests` and `clients` of /status."""
        oldest = itertools.islice(self.open.values(), _LISTED_SEQUENCES)
        return {
            "requests": {
                "open": len(self.open),
                "oldest": list(map(_sequence_status, oldest)),
                "finished": list(self._finished),
                "first_token_seconds": [round(seconds, 3) for seconds in self.first_token_seconds],
            },
            "clients": [{"name": name, **asdict(counts)} for name, counts in self.clients.items()],
        }


def _sequence_status(trace: Trace) -> dict[str, Any]:
    has_begun = trace.generated_tokens > 0
    return {
        "id": trace.id,
        "client": trace.record.client or NO_CLIENT,
        "model": trace.model,
        "age_seconds": round(time.monotonic() - trace.arrived_at, 3),
        "prompt_tokens": trace.prompt_tokens,
        "prefilled_tokens": trace.prompt_tokens if has_begun else trace.prefilled_tokens,
        "generated_tokens": trace.generated_tokens,
        "cached_tokens": trace.cached_tokens if has_begun else None,
        "first_token_seconds": round(trace.first_token_at - trace.arrived_at, 3) if has_begun else None,
    }
