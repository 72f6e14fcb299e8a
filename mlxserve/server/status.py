"""GET /v1/models, /health and /status"""

from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.core.errors import EngineUnavailableError
from mlxserve.server.errors import ApiError
from mlxserve.server.model import ServedModel


def _model_card(request: Request) -> dict[str, Any]:
    model: ServedModel = request.app.state.model
    return {
        "id": model.name,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "mlxserve",
        "max_model_len": model.max_model_len,
    }


async def list_models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": [_model_card(request)]})


async def retrieve_model(request: Request) -> Response:
    card, name = _model_card(request), request.path_params["name"]
    if name != card["id"]:
        message = f"There is no model {name!r} here. This server has {card['id']!r}."
        raise ApiError(message, param="model", code="model_not_found", status=404)
    return JSONResponse(card)


async def health(request: Request) -> Response:
    model: ServedModel = request.app.state.model
    if (problem := model.engine.problem()) is not None:
        raise EngineUnavailableError(problem)
    return JSONResponse({"status": "ok"})


def model_status(model: ServedModel) -> dict[str, Any]:
    """Sizes are 0 while the model loads, so that the keys are always the same."""
    info, stats = model.engine.info, model.engine.stats
    token_bytes = info.kv_bytes_per_token if info else 0
    return {
        "name": model.name,
        "problem": model.engine.problem(),
        "pid": info.pid if info else 0,
        "backend": info.backend if info else "",
        "weights_bytes": info.weights_bytes if info else 0,
        "max_model_len": info.max_model_len if info else 0,
        "kv_capacity_bytes": info.kv_capacity_bytes if info else 0,
        "kv_allocated_bytes": stats.kv_allocated_tokens * token_bytes,
        "kv_used_bytes": stats.kv_used_tokens * token_bytes,
        **asdict(stats),
    }


def memory_status(model: ServedModel) -> dict[str, int]:
    info = model.engine.info
    return {"limit_bytes": info.limit_bytes if info else 0, "used_bytes": model.engine.memory_used_bytes()}


async def status(request: Request) -> Response:
    model: ServedModel = request.app.state.model
    return JSONResponse({"memory": memory_status(model), "models": [model_status(model)]})
