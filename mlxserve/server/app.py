"""Assembles the HTTP application from its APIs, its middleware and the state that requests share."""

import functools
import time
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from mlxserve.core.memory.front import FixedRoom
from mlxserve.core.memory.ledger import LedgerState
from mlxserve.server.anthropic.routes import ANTHROPIC_API
from mlxserve.server.dashboard.routes import dashboard_routes
from mlxserve.server.http.access import Access
from mlxserve.server.http.errors import EXPECTED_ERRORS, error_response
from mlxserve.server.http.middleware import StripRootPath, guards
from mlxserve.server.infill import infill
from mlxserve.server.loading import load_model, unload_model
from mlxserve.server.memory import ReleaseReservations, RequestMemory
from mlxserve.server.monitoring.metrics import Metrics, RecordRequests, metrics
from mlxserve.server.monitoring.status import health, status, version
from mlxserve.server.ollama.routes import OLLAMA_API
from mlxserve.server.openai.routes import OPENAI_API
from mlxserve.server.openapi import openapi
from mlxserve.server.pipeline import error_body
from mlxserve.server.registry import ModelRegistry
from mlxserve.server.rerank import RERANK_PATHS, rerank
from mlxserve.server.responses.routes import RESPONSES_API
from mlxserve.server.responses.store import ResponseStore
from mlxserve.server.tokenizers import Tokenizers
from mlxserve.server.workers import Workers

APIS = (OPENAI_API, RESPONSES_API, ANTHROPIC_API, OLLAMA_API)
"""The first one also writes the errors of any path that belongs to no API."""


def create_app(
    models: ModelRegistry,
    memory: Callable[[], LedgerState],
    access: Access,
    request_memory: RequestMemory | None = None,
) -> Starlette:
    """Return the app, which may be served while the engines still load."""
    request_memory = request_memory or RequestMemory(FixedRoom())
    app_metrics = Metrics(models, memory, access, request_memory)
    app = Starlette(
        routes=[
            *(route for api in APIS for route in api.routes),
            *(Route(path, rerank, methods=["POST"]) for path in RERANK_PATHS),
            Route("/infill", infill, methods=["POST"]),
            Route("/models/load", load_model, methods=["POST"]),
            Route("/models/unload", unload_model, methods=["POST"]),
            Route("/health", health),
            Route("/status", status),
            Route("/version", version),
            Route("/openapi.json", openapi),
            Route("/metrics", metrics),
            *dashboard_routes(),  # Claude Code tests its connection with HEAD /
        ],
        middleware=[
            *([Middleware(StripRootPath, access.root_path)] if access.root_path else []),
            Middleware(RecordRequests, app_metrics),
            *guards(access),
            Middleware(ReleaseReservations),
        ],
        # Starlette raises an error again, for the log, only after the handler of plain Exception.
        exception_handlers=dict.fromkeys((*EXPECTED_ERRORS, HTTPException, Exception), error_response),
    )
    app.state.error_body = functools.partial(error_body, APIS)
    app.state.models = models
    app.state.access = access
    app.state.memory = memory
    app.state.request_memory = request_memory
    app.state.tokenizers = Tokenizers(app.state.request_memory, memory)
    app.state.metrics = app_metrics
    app.state.workers = Workers()
    app.state.responses = ResponseStore(app.state.request_memory)
    app.state.created = int(time.time())
    return app
