"""GET /metrics, for Prometheus"""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.core.ledger import Snapshot
from mlxserve.server.model import ServedModel
from mlxserve.server.status import model_status, problems

_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
# Keys of /status, and what they mean.
_MODEL_FIGURES = {
    "running": "Sequences in the batch.",
    "waiting": "Sequences in the queue.",
    "weights_bytes": "Size of the weights in memory.",
    "kv_capacity_bytes": "The most that the KV pool may grow to.",
    "kv_allocated_bytes": "Size of the KV pool now.",
    "kv_used_bytes": "KV memory that running sequences hold.",
    "steps_total": "Engine steps.",
    "prompt_tokens_total": "Prompt tokens admitted, cached ones included.",
    "cached_tokens_total": "Prompt tokens that came from the prefix cache.",
    "prefill_tokens_total": "Prompt tokens computed, again after a preemption.",
    "generated_tokens_total": "Tokens sampled.",
    "guessed_tokens_total": "Guesses that speculation checked.",
    "accepted_tokens_total": "Guesses that were right.",
    "preemptions_total": "Sequences that gave up their pages to others.",
}


class _EngineCollector(Collector):
    def __init__(self, models: Sequence[ServedModel], memory: Callable[[], Snapshot]) -> None:
        self._models = models
        self._memory = memory

    def collect(self) -> Iterator[Metric]:
        statuses, memory = [model_status(model) for model in self._models], self._memory()
        for key, meaning in _MODEL_FIGURES.items():
            kind = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            family = kind(f"mlxserve_{key}", meaning, labels=["model"])
            for status in statuses:
                family.add_metric([status["name"]], status[key])
            yield family
        loaded = GaugeMetricFamily("mlxserve_loaded", "1 while the model is in memory.", labels=["model"])
        for status in statuses:
            loaded.add_metric([status["name"]], status["state"] == "ready")
        yield loaded
        yield GaugeMetricFamily("mlxserve_healthy", "1 while /health is 200.", not problems(self._models))
        yield GaugeMetricFamily("mlxserve_memory_limit_bytes", "The memory budget.", memory.limit_bytes)
        yield GaugeMetricFamily("mlxserve_memory_used_bytes", "Use of the budget.", memory.used_bytes)


class Metrics:
    def __init__(self, models: Sequence[ServedModel], memory: Callable[[], Snapshot]) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(models, memory))

        def histogram(name: str, meaning: str) -> dict[str, Histogram]:
            family = Histogram(name, meaning, ["model"], buckets=_BUCKETS_SECONDS, registry=registry)
            return {model.name: family.labels(model.name) for model in models}

        self.first_token_seconds = histogram("mlxserve_first_token_seconds", "Arrival to a first token.")
        self.latency_seconds = histogram("mlxserve_latency_seconds", "Arrival to a choice's last token.")
        self.requests = Counter("mlxserve_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self.choices = Counter(
            "mlxserve_choices", "Choices, by how they ended.", ["outcome"], registry=registry
        )


class CountRequests:
    """Middleware. It labels by route and not by path, so that clients cannot add labels without end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status = 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            route = scope.get("route")
            self._metrics.requests.labels(route.path if route else "unknown", status).inc()


async def metrics(request: Request) -> Response:
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return Response(encode(request.app.state.metrics.registry), headers={"Content-Type": content_type})
