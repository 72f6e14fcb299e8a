"""Serves the routes with which Ollama's apps list, inspect and download models."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.http.body_limits import read_body
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.middleware import require_trusted_page
from mlxserve.server.http.streaming import NDJSON_MEDIA_TYPE, FrameStream, Json, json_line, until_disconnect
from mlxserve.server.model import ServedModel
from mlxserve.server.ollama.writer import ollama_error_body, timestamp
from mlxserve.server.parsing.body import RequestFields, parse_body
from mlxserve.server.registry import LATEST, registry_of

API_VERSION = "0.13.0"
"""The release of Ollama whose API this is. Apps compare it with the one that they need."""

# Ollama shows a model that is kept for ever as expiring in some centuries.
_FOR_EVER_SECONDS = 200 * 365 * 86400
_PARAMETER_NAMES = {
    "repetition_penalty": "repeat_penalty",
    "repetition_window": "repeat_last_n",
    "max_tokens": "num_predict",
}
_MAX_NAME_CHARS = 1024


class NamedModel(RequestFields):
    """The fields of a request that only names a model. Older apps call that field `name`."""

    model: str = Field("", max_length=_MAX_NAME_CHARS)
    name: str = Field("", max_length=_MAX_NAME_CHARS)
    stream: bool = True


async def _read_named(request: Request) -> NamedModel:
    async with read_body(request) as body:
        return await body.in_thread(lambda data: parse_body(data, NamedModel))


def _tagged(name: str) -> str:
    """Apps take a name without a tag for one that ends in `:latest`, and look for that."""
    return name if ":" in name else name + LATEST


def _details(model: ServedModel) -> Json:
    description = model.describe()
    count = description.parameters
    return {
        "parent_model": "",
        "format": description.format,
        "family": description.architecture,
        "families": [description.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": description.quantization,
    }


def _entry(model: ServedModel, name: str) -> Json:
    description = model.describe()
    return {
        "name": _tagged(name),
        "model": _tagged(name),
        "size": description.size_bytes,
        "digest": description.digest,
        "details": _details(model),
    }


async def version(request: Request) -> Response:
    return JSONResponse({"version": API_VERSION})


async def tags(request: Request) -> Response:
    await registry_of(request).refresh()
    entries = [
        _entry(model, name)
        | {"modified_at": timestamp(about.modified_at), "capabilities": about.capabilities}
        for model in registry_of(request)
        for about in [model.describe()]
        for name in model.names
    ]
    return JSONResponse({"models": entries})


async def running(request: Request) -> Response:
    entries = []
    for model in registry_of(request):
        if (engine := model.engine).state == "ready" and (info := engine.info):
            held_bytes = info.weights_bytes + engine.stats.kv_allocated_tokens * info.kv_bytes_per_token
            expires_at = time.time() + min(engine.unloads_in_seconds, _FOR_EVER_SECONDS)
            loaded = {
                "size": held_bytes,
                "size_vram": held_bytes * info.is_gpu,
                "context_length": info.max_model_len,
            }
            entries.append(_entry(model, model.name) | loaded | {"expires_at": timestamp(expires_at)})
    return JSONResponse({"models": entries})


async def show(request: Request) -> Response:
    named = await _read_named(request)
    model = await registry_of(request).find(named.model or named.name or None)
    description = model.describe()
    architecture, context_tokens = description.architecture, model.max_model_len or description.context_tokens
    values = {"num_ctx": context_tokens} | (
        model.defaults.shown() if "completion" in description.capabilities else {}
    )
    lines = [
        f"{_PARAMETER_NAMES.get(name, name):<30} {json.dumps(each)}"
        for name, value in values.items()
        for each in (value if isinstance(value, tuple) else [value])
    ]
    # Ollama's templates are in Go's language. Apps only search them for the names of what they may send.
    template = "{{ .Prompt }}" + "".join(
        field
        for name, field in (("insert", "{{ .Suffix }}"), ("tools", "{{ .Tools }}"))
        if name in description.capabilities
    )
    return JSONResponse(
        {
            "modelfile": "\n".join([f"FROM {_tagged(model.name)}", *(f"PARAMETER {line}" for line in lines)]),
            "parameters": "\n".join(lines),
            "template": template,
            "system": model.defaults.system_prompt,
            "details": _details(model),
            "model_info": {
                "general.architecture": architecture,
                "general.basename": model.name,
                "general.parameter_count": description.parameters,
                f"{architecture}.context_length": context_tokens,
                f"{architecture}.embedding_length": description.hidden_size,
            },
            "capabilities": description.capabilities,
            "modified_at": timestamp(description.modified_at),
        }
    )


async def pull(request: Request) -> Response:
    require_trusted_page(request)
    registry = registry_of(request)
    if (library := registry.library) is None or not library.allows_pull:
        message = "This server downloads nothing. Use `mlxserve pull`, or start it with --allow-pull."
        raise ApiError(message, code="pull_not_allowed", status=403)
    named = await _read_named(request)
    if not (name := named.model or named.name):
        raise ApiError("The request names no model to download.", param="model")
    latest: Json = {"status": "pulling manifest"}

    async def lines() -> AsyncGenerator[str, None]:
        nonlocal latest
        async with aclosing(library.pull(name)) as steps:
            async for step in steps:
                # Apps draw a bar for each digest. Ollama's own takes characters 7 to 19 for its label.
                latest = {"status": step.label.lower(), "digest": f"sha256:{'0' * 64}"}
                latest |= {"total": step.total_bytes, "completed": step.done_bytes}
                yield json_line(latest)
        await registry.refresh()
        yield json_line({"status": "success"})

    async def finish() -> Response:
        async with aclosing(lines()) as all_lines:
            async for _ in all_lines:
                pass
        return JSONResponse({"status": "success"})

    if not named.stream:
        return await until_disconnect(request.receive, finish())
    return FrameStream(
        NDJSON_MEDIA_TYPE,
        lines(),
        lambda: json_line(latest),
        lambda error: json_line(ollama_error_body(error)),
    )


async def refuse_change(request: Request) -> Response:
    message = (
        f"This server has no {request.scope['path']}. `mlxserve rm` deletes a model, and a model's table in "
        "the config file gives it other names and settings."
    )
    raise ApiError(message, code="not_implemented", status=501)
