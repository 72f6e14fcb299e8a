"""Serves GET /metrics for Prometheus, and has the middleware that counts and logs every request."""

import logging
from collections.abc import Callable, Iterator, Mapping
from http import HTTPMethod
from typing import Any

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.core.memory.ledger import LedgerState
from mlxserve.server.http.access import Access
from mlxserve.server.http.errors import CLIENT_CLOSED_REQUEST, as_api_error, error_response, lacks_descriptors
from mlxserve.server.http.middleware import client_of
from mlxserve.server.memory import RequestMemory
from mlxserve.server.model import ServedModel
from mlxserve.server.monitoring.activity import ActivityTracker, ClientCounts
from mlxserve.server.monitoring.record import (
    ID_HEADER,
    RequestRecord,
    current_record,
    note_failure,
    record_of,
)
from mlxserve.server.monitoring.request_metrics import label_values, request_metrics
from mlxserve.server.monitoring.status import model_status, problems
from mlxserve.server.registry import ModelRegistry

# Keys of `_figures`, what they mean, and vLLM's names for them.
_MODEL_FIGURES = {
    "loaded": ("1 while the model is in memory.",),
    "running": ("Sequences in the batch.", "vllm:num_requests_running"),
    "waiting": ("Sequences in the queue.", "vllm:num_requests_waiting"),
    "weights_bytes": ("Size of the weights in memory.",),
    "kv_capacity_bytes": ("The most that the KV pool may grow to.",),
    "kv_allocated_bytes": ("Size of the KV pool now.",),
    "kv_used_bytes": ("KV memory that running sequences hold.",),
    "kv_used_ratio": ("Used KV memory over the pool's capacity, from 0 to 1.", "vllm:kv_cache_usage_perc"),
    "steps_total": ("Engine steps.",),
    "prompt_tokens_total": (
        "Prompt tokens admitted, cached ones included.",
        "vllm:prompt_tokens_total",
        "vllm:prefix_cache_queries_total",
    ),
    "cached_tokens_total": (
        "Prompt tokens that came from the prefix cache, in memory or on disk.",
        "vllm:prompt_tokens_cached_total",
    ),
    "memory_hit_tokens_total": ("Prompt tokens that were found in memory.", "vllm:prefix_cache_hits_total"),
    "memory_miss_tokens_total": (
        "Prompt tokens that were not found in memory.",
        "vllm:external_prefix_cache_queries_total",
    ),
    "disk_hit_tokens_total": ("Prompt tokens that came from disk.", "vllm:external_prefix_cache_hits_total"),
    "disk_read_bytes_total": ("Read from the disk cache.",),
    "disk_written_bytes_total": ("Written to the disk cache.",),
    "prefill_tokens_total": ("Prompt tokens computed, again after a preemption.",),
    "generated_tokens_total": ("Tokens sampled.", "vllm:generation_tokens_total"),
    "guessed_tokens_total": ("Draft tokens that were verified.", "vllm:spec_decode_num_draft_tokens_total"),
    "accepted_tokens_total": (
        "Draft tokens that were accepted.",
        "vllm:spec_decode_num_accepted_tokens_total",
    ),
    "preemptions_total": ("Sequences that gave up their pages to others.", "vllm:num_preemptions_total"),
    "restarts_total": ("Engines that were replaced after a fault.",),
}
_CLIENT_FIGURES = {
    "open_requests": "HTTP requests that have not ended.",
    "requests_total": "HTTP requests that have ended, other than successful polls.",
    "refusals_total": "Those of them that got a 4xx or a 503.",
    "prompt_tokens_total": "Prompt tokens queued, cached ones included.",
    "cached_tokens_total": "Prompt tokens that came from the prefix cache.",
    "generated_tokens_total": "Tokens of replies.",
}

logger = logging.getLogger("mlxserve.requests")

_POLLED_PATHS = ("/", "/health", "/status", "/metrics")
_UNKNOWN = "unknown"


def _figures(model: ServedModel) -> dict[str, Any]:
    status, info = model_status(model), model.engine.info
    memory_hit_tokens = status["cached_tokens_total"] - status["disk_hit_tokens_total"]
    return status | {
        "loaded": status["state"] == "ready",
        "kv_used_ratio": status["kv_used_tokens"] / max(info.kv_capacity_tokens, 1) if info else 0,
        "memory_hit_tokens_total": memory_hit_tokens,
        "memory_miss_tokens_total": status["prompt_tokens_total"] - memory_hit_tokens,
    }


class EngineCollector(Collector):
    """Reports the figures of each model and of the memory budget when Prometheus asks."""

    def __init__(
        self,
        models: ModelRegistry,
        memory: Callable[[], LedgerState],
        memory_problem: Callable[[], str | None],
    ) -> None:
        self._models = models
        self._memory = memory
        self._memory_problem = memory_problem

    def collect(self) -> Iterator[Metric]:
        by_model, memory = {model.name: _figures(model) for model in self._models}, self._memory()
        for key, (meaning, *vllm_names) in _MODEL_FIGURES.items():
            kind = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            for name in (f"mlxserve_{key}", *vllm_names):
                family = kind(name, meaning)
                for model, figures in by_model.items():
                    family.add_sample(name, label_values(name, model), figures[key])
                yield family
        is_healthy = not problems(self._models, self._memory_problem())
        yield GaugeMetricFamily("mlxserve_healthy", "1 while /health is 200.", is_healthy)
        yield GaugeMetricFamily("mlxserve_memory_limit_bytes", "The memory budget.", memory.limit_bytes)
        yield GaugeMetricFamily("mlxserve_memory_used_bytes", "Use of the budget.", memory.used_bytes)


class ClientCollector(Collector):
    """Gives each key's counts. The names come from the settings, so no request can add a label."""

    def __init__(self, clients: Mapping[str, ClientCounts]) -> None:
        self._clients = clients

    def collect(self) -> Iterator[Metric]:
        for key, meaning in _CLIENT_FIGURES.items():
            kind = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            family = kind(f"mlxserve_client_{key}", meaning, labels=["client"])
            for name, counts in self._clients.items():
                family.add_metric([name], getattr(counts, key))
            yield family


class Metrics:
    """All that a server counts."""

    def __init__(
        self,
        models: ModelRegistry,
        memory: Callable[[], LedgerState],
        access: Access,
        request_memory: RequestMemory,
    ) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(EngineCollector(models, memory, lambda: request_memory.problem()))
        of_model = request_metrics(registry)
        # Or a rate would miss the first request. A library's models come later, and most are never used.
        for model in models:
            of_model(model.name)
        self.activity = ActivityTracker(of_model, [client.name for client in access.clients])
        registry.register(ClientCollector(self.activity.clients))
        self.requests = Counter("mlxserve_requests", "HTTP requests.", ["route", "status"], registry=registry)


class RecordRequests:
    """The outermost middleware. It names each request's client, and at its end counts it and logs a line.

    It gives the route and never the path, so that a client can neither add labels nor write in the log.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, activity = Request(scope), self._metrics.activity
        record = record_of(request)
        if client := client_of(request.app.state.access, request):
            record.client, record.cache_scope = client.name, client.cache_scope
        counts = activity.counts_of(record)
        path = scope["path"]
        is_poll = request.method in ("GET", "HEAD") and (
            path in _POLLED_PATHS or path.startswith("/dashboard/")
        )
        counts.open_requests += not is_poll
        token = current_record.set(record)
        try:
            await self._answer(request, record, receive, send)
        finally:
            current_record.reset(token)
            counts.open_requests -= not is_poll
            self._note_end(request, record, is_quiet=is_poll and record.status < 400)

    async def _answer(self, request: Request, record: RequestRecord, receive: Receive, send: Send) -> None:
        is_whole = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_whole
            if message["type"] == "http.response.start":
                record.sent_status = message["status"]
                MutableHeaders(scope=message)[ID_HEADER] = record.id
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(request.scope, receive, send_and_note)
        except BaseException as error:
            if isinstance(error, OSError) and lacks_descriptors(error) and not record.sent_status:
                return await (await error_response(request, error))(request.scope, receive, send_and_note)
            # Starlette makes this an error of its own if the response has begun.
            cause = error.__cause__ if record.sent_status and error.__cause__ else error
            failure = as_api_error(cause)
            note_failure(failure.status, failure.code)
            raise
        if not is_whole and not record.failure_status:
            note_failure(CLIENT_CLOSED_REQUEST, "client_left")

    def _note_end(self, request: Request, record: RequestRecord, is_quiet: bool) -> None:
        reached = request.scope.get("route")
        status = record.sent_status or record.status
        self._metrics.requests.labels(reached.path if reached else _UNKNOWN, status).inc()
        if record.model:
            self._metrics.activity.note_finished(record, _route_of(request))
        if not is_quiet:
            counts = self._metrics.activity.counts_of(record)
            counts.requests_total += 1
            is_refusal = 400 <= record.status < CLIENT_CLOSED_REQUEST or record.status == 503
            counts.refusals_total += is_refusal
        if logger.isEnabledFor(level := logging.DEBUG if is_quiet else logging.INFO):
            method = request.method if request.method in HTTPMethod.__members__ else _UNKNOWN
            logger.log(level, "request %s", record.log_line(method, _route_of(request)))


def _route_of(request: Request) -> str:
    """Return the route that a request meant, even if it was refused before it was routed."""
    meant = (route.path for route in request.app.routes if route.matches(request.scope)[0] != Match.NONE)
    return reached.path if (reached := request.scope.get("route")) else next(meant, _UNKNOWN)


async def metrics(request: Request) -> Response:
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return Response(encode(request.app.state.metrics.registry), headers={"Content-Type": content_type})
