"""Serves GET /v1/models, /health and /status."""

import os
import time
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.memory.ledger import LedgerState
from mlxserve.core.version import __version__
from mlxserve.server.http.middleware import is_let_in
from mlxserve.server.model import ServedModel
from mlxserve.server.monitoring.activity import ActivityTracker
from mlxserve.server.registry import ModelRegistry, registry_of

# The dashboard asks every second, which is no reason to read the library's folders that often.
_POLLED_SECONDS = 3


def _model_card(request: Request, model: ServedModel, name: str) -> dict[str, Any]:
    """Describe a model for OpenAI's and Anthropic's SDKs at once, since both ask at this address."""
    # Anthropic's SDK has a field of this name, with other contents.
    own = {} if "anthropic-version" in request.headers else {"capabilities": model.describe().capabilities}
    return {
        "id": name,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "mlxserve",
        "max_model_len": model.max_model_len,
        "type": "model",
        "display_name": name,
        "created_at": f"{datetime.fromtimestamp(request.app.state.created, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "lifecycle": "active",
        "max_input_tokens": model.max_model_len,
        "state": model.engine.state,
        **own,
    }


async def list_models(request: Request) -> Response:
    await registry_of(request).refresh()
    cards = [_model_card(request, model, name) for model in registry_of(request) for name in model.names]
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return JSONResponse(
        {"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last}
    )


async def retrieve_model(request: Request) -> Response:
    name = request.path_params["name"]
    return JSONResponse(_model_card(request, await registry_of(request).find(name), name))


def problems(models: ModelRegistry, memory_problem: str | None = None) -> list[str]:
    """List the reasons why an ordinary request cannot be served. Mere load is not one."""
    found = [
        f"{model.name}: {problem}" if len(models) > 1 else problem
        for model in models
        if (problem := model.engine.problem())
    ]
    return [*found, memory_problem] if memory_problem else found


async def health(request: Request) -> Response:
    if found := problems(request.app.state.models, request.app.state.request_memory.problem()):
        # The reason names models and may hold paths, and this route needs no key.
        if not is_let_in(request.app.state.access, request):
            raise EngineUnavailableError("The server is not ready. Send a key to learn why.")
        raise EngineUnavailableError(" ".join(found))
    return JSONResponse({"status": "ok"})


def model_status(model: ServedModel) -> dict[str, Any]:
    """Return a model's entry in /status. Sizes are 0 unless it is loaded, so the keys never change."""
    engine, description = model.engine, model.describe()
    info, stats = engine.info if engine.state == "ready" else None, engine.stats
    token_bytes = info.kv_bytes_per_token if info else 0
    return {
        "name": model.name,
        "state": engine.state,
        "problem": engine.problem(),
        "pid": info.pid if info else 0,
        "on_demand": engine.on_demand,
        "runner": description.runner,
        "capabilities": description.capabilities,
        "architecture": description.architecture,
        "quantization": description.quantization,
        "size_bytes": description.size_bytes,
        "backend": info.backend if info else "",
        "weights_bytes": info.weights_bytes if info else 0,
        "ranks": [asdict(rank) for rank in info.ranks] if info else [],
        "max_model_len": model.max_model_len or 0,
        "sampling_defaults": model.defaults.shown(),
        "kv_capacity_bytes": info.kv_capacity_bytes if info else 0,
        "kv_allocated_bytes": stats.kv_allocated_tokens * token_bytes,
        "kv_used_bytes": stats.kv_used_tokens * token_bytes,
        **asdict(stats),
    }


def _memory_status(snapshot: LedgerState) -> dict[str, Any]:
    entries = [
        {
            "name": entry.name,
            "pid": entry.pid,
            "server_pid": entry.server_pid,
            "is_engine": entry.is_engine,
            "fixed_bytes": entry.fixed_bytes,
            "reserved_bytes": entry.reserved_bytes,
            "pool_bytes": entry.pool_bytes,
            "suspended": entry.id in snapshot.stopped,
        }
        for entry in snapshot.entries
    ]
    own = snapshot.of_server(os.getpid())
    return {
        "limit_bytes": snapshot.limit_bytes,
        "server_limit_bytes": own.limit_bytes if own else 0,
        "used_bytes": snapshot.used_bytes,
        "entries": entries,
    }


def _rounded(seconds: float) -> float:
    return round(max(seconds, 0), 3)


async def version(request: Request) -> Response:
    return JSONResponse({"version": __version__})


async def status(request: Request) -> Response:
    activity: ActivityTracker = request.app.state.metrics.activity
    registry, waits = registry_of(request), activity.first_token_seconds_by_model
    await registry.refresh(_POLLED_SECONDS)
    return JSONResponse(
        {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_seconds": _rounded(time.monotonic() - activity.began_at),
            "library": registry.library is not None,
            "allows_pull": bool(registry.library and registry.library.allows_pull),
            "memory": _memory_status(request.app.state.memory()),
            "models": [
                model_status(model) | {"first_token_seconds": list(map(_rounded, waits.get(model.name, ())))}
                for model in registry
            ],
            **activity.status(),
        }
    )
