"""Serves POST /models/load and /models/unload, which llama.cpp's server has too."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.http.middleware import require_trusted_page
from mlxserve.server.http.streaming import until_disconnect
from mlxserve.server.model import ServedModel
from mlxserve.server.registry import addressed


async def _named_model(request: Request) -> ServedModel:
    require_trusted_page(request)
    async with addressed(request, exact_name=True) as (model, _):
        return model


async def load_model(request: Request) -> Response:
    model = await _named_model(request)
    await until_disconnect(request.receive, model.engine.load(time.time()))
    return JSONResponse({"model": model.name, "state": model.engine.state})


async def unload_model(request: Request) -> Response:
    """A model with open requests keeps its state, and unloads when they have ended."""
    model = await _named_model(request)
    await model.engine.unload()
    return JSONResponse({"model": model.name, "state": model.engine.state})
