"""The HTTP application."""

import time
from collections.abc import Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from mlxserve.core.memory.front import FixedRoom
from mlxserve.core.memory.ledger import LedgerState
from mlxserve.server.anthropic.routes import count_tokens, create_message
from mlxserve.server.dashboard.routes import dashboard_routes
from mlxserve.server.http.access import Access
from mlxserve.server.http.errors import EXPECTED_ERRORS, error_response
from mlxserve.server.http.middleware import StripRootPath, guards
from mlxserve.server.memory import ReleaseReservations, RequestMemory
from mlxserve.server.model import ServedModel
from mlxserve.server.monitoring.metrics import Metrics, RecordRequests, metrics
from mlxserve.server.monitoring.status import health, list_models, retrieve_model, status
from mlxserve.server.openai.chat import chat_completions
from mlxserve.server.openai.completions import completions
from mlxserve.server.openai.embeddings import embeddings
from mlxserve.server.openai.tokens import detokenize, tokenize
from mlxserve.server.responses.routes import create_response, stored_response
from mlxserve.server.responses.store import ResponseStore
from mlxserve.server.tokenizers import Tokenizers
from mlxserve.server.workers import Workers


def create_app(
    models: Sequence[ServedModel],
    memory: Callable[[], LedgerState],
    access: Access,
    request_memory: RequestMemory | None = None,
) -> Starlette:
    """The app may be served while the engines still load."""
    request_memory = request_memory or RequestMemory(FixedRoom())
    app_metrics = Metrics(models, memory, access, request_memory)
    app = Starlette(
        routes=[
            Route("/v1/chat/completions", chat_completions, methods=["POST"]),
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/responses", create_response, methods=["POST"]),
            Route("/v1/responses/resp_{key}", stored_response, methods=["GET", "DELETE"]),
            Route("/v1/messages", create_message, methods=["POST"]),
            Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
            Route("/v1/embeddings", embeddings, methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", retrieve_model),
            Route("/tokenize", tokenize, methods=["POST"]),
            Route("/detokenize", detokenize, methods=["POST"]),
            Route("/health", health),
            Route("/status", status),
            Route("/metrics", metrics),
            *dashboard_routes(),  # Claude Code tests its connection with HEAD /
        ],
        middleware=[
            *([Middleware(StripRootPath, access.root_path)] if access.root_path else []),
            Middleware(RecordRequests, app_metrics, access),
            *guards(access),
            Middleware(ReleaseReservations),
        ],
        # Starlette raises an error again, for the log, only after the handler of plain Exception.
        exception_handlers=dict.fromkeys((*EXPECTED_ERRORS, HTTPException, Exception), error_response),
    )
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
