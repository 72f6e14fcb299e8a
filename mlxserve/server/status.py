"""GET /v1/models, /health and /status"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.ledger import Snapshot
from mlxserve.server.model import ServedModel, model_named


def _model_card(request: Request, model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "mlxserve",
        "max_model_len": model.max_model_len,
    }


async def list_models(request: Request) -> Response:
    cards = [_model_card(request, model) for model in request.app.state.models]
    return JSONResponse({"object": "list", "data": cards})


async def retrieve_model(request: Request) -> Response:
    model = model_named(request.app.state.models, request.path_params["name"])
    return JSONResponse(_model_card(request, model))


def problems(models: Sequence[ServedModel]) -> list[str]:
    return [
        f"{model.name}: {problem}" if len(models) > 1 else problem
        for model in models
        if (problem := model.engine.problem())
    ]


async def health(request: Request) -> Response:
    if found := problems(request.app.state.models):
        raise EngineUnavailableError(" ".join(found))
    return JSONResponse({"status": "ok"})


def model_status(model: ServedModel) -> dict[str, Any]:
    """Sizes are 0 unless the model is loaded, so that the keys are always the same."""
    engine = model.engine
    info, stats = engine.info if engine.state == "ready" else None, engine.stats
    token_bytes = info.kv_bytes_per_token if info else 0
    return {
        "name": model.name,
        "state": engine.state,
        "problem": engine.problem(),
        "pid": info.pid if info else 0,
        "backend": info.backend if info else "",
        "weights_bytes": info.weights_bytes if info else 0,
        "ranks": [asdict(rank) for rank in info.ranks] if info else [],
        "max_model_len": model.max_model_len or 0,
        "kv_capacity_bytes": info.kv_capacity_bytes if info else 0,
        "kv_allocated_bytes": stats.kv_allocated_tokens * token_bytes,
        "kv_used_bytes": stats.kv_used_tokens * token_bytes,
        **asdict(stats),
    }


def _memory_status(snapshot: Snapshot) -> dict[str, Any]:
    entries = [
        {
            "name": entry.name,
            "pid": entry.pid,
            "server_pid": entry.server_pid,
            "is_engine": entry.is_engine,
            "fixed_bytes": entry.fixed_bytes,
            "pool_bytes": entry.pool_bytes,
            "suspended": entry.id in snapshot.stopped,
        }
        for entry in snapshot.entries
    ]
    return {"limit_bytes": snapshot.limit_bytes, "used_bytes": snapshot.used_bytes, "entries": entries}


async def status(request: Request) -> Response:
    models = [model_status(model) for model in request.app.state.models]
    return JSONResponse({"memory": _memory_status(request.app.state.memory()), "models": models})
