"""GET /metrics, for Prometheus"""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.core.ledger import Snapshot
from mlxserve.server.activity import Activity
from mlxserve.server.engine_metrics import EngineCollector
from mlxserve.server.model import ServedModel
from mlxserve.server.request_metrics import request_metrics


class Metrics:
    def __init__(self, models: Sequence[ServedModel], memory: Callable[[], Snapshot]) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(EngineCollector(models, memory))
        self.activity = Activity(request_metrics(registry, [model.name for model in models]))
        self.requests = Counter("mlxserve_requests", "HTTP requests.", ["route", "status"], registry=registry)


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
