"""Serves Ollama's routes that use a model, and lists all of its API."""

import functools
import time
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlxserve.server.http.body_limits import Body
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.middleware import require_trusted_page
from mlxserve.server.http.streaming import json_response, until_disconnect
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ServedModel
from mlxserve.server.monitoring.record import record_of
from mlxserve.server.ollama import models
from mlxserve.server.ollama.request import Errand, KeepAlive, ParsedOllama, parse_chat, parse_generate
from mlxserve.server.ollama.writer import OllamaWriter, durations, ollama_error_body, piece
from mlxserve.server.openai.embeddings import EmbeddingOptions, Embeddings, as_inputs, embed
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.parsing.known_fields import OLLAMA_EMBEDDING_FIELDS, FieldTable
from mlxserve.server.parsing.options import Integer
from mlxserve.server.pipeline import Api, prepare, write_reply
from mlxserve.server.registry import addressed
from mlxserve.server.workers import SMALL_BYTES
from mlxserve.text.codec import TextCodec

# Frameworks send a whole corpus in one call, since Ollama sets no limit.
_MAX_INPUTS = 1 << 16


class OllamaEmbed(EmbeddingOptions):
    """The fields of /api/embed, which unlike OpenAI's cuts a long input unless it is told not to."""

    known: ClassVar[FieldTable] = OLLAMA_EMBEDDING_FIELDS

    input: Annotated[list[Any], Field(min_length=1, max_length=_MAX_INPUTS), BeforeValidator(as_inputs)]
    truncate_prompt_tokens: Annotated[Integer | None, BeforeValidator(lambda count: count or None)] = -1
    keep_alive: KeepAlive | None = None


async def _only_loads(request: Request, model: ServedModel, body: Body) -> str | None:
    """Load or unload the model if the request has nothing for it to do, and return which."""
    if len(body.data) > SMALL_BYTES:
        return None
    errand = await body.in_thread(lambda data: parse_body(data, Errand))
    if not errand.is_empty:
        return None
    if errand.keep_alive == 0:
        require_trusted_page(request)
        await model.engine.unload()
        return "unload"
    await until_disconnect(request.receive, model.engine.load(time.time()))
    _keep(request, model, errand.keep_alive)
    return "load"


def _keep(request: Request, model: ServedModel, seconds: float | None) -> None:
    """Obey `keep_alive` once the request has ended. Set sooner, a zero could unload the model before it."""
    if seconds is not None:
        reservation_of(request).on_release(lambda: model.engine.keep_for(seconds))


async def _generate(parse: Callable[[bytes, TextCodec, int], ParsedOllama], request: Request) -> Response:
    arrived_at = time.time()
    async with addressed(request, exact_name=True) as (model, body):
        name = await body.model_name() or model.name
        if reason := await _only_loads(request, model, body):
            return JSONResponse(piece(name, parse is parse_chat) | {"done": True, "done_reason": reason})
        parsed, generation = await prepare(request, model, body, parse, arrived_at)
    _keep(request, model, parsed.keep_alive)
    return await write_reply(request, parsed.stream, generation, OllamaWriter(parsed, generation, name))


async def _embed(request: Request, takes_many: bool) -> tuple[str, Embeddings | None]:
    def parse(data: bytes) -> OllamaEmbed:
        options = parse_body(data, OllamaEmbed)
        if not takes_many and len(options.input) > 1:
            raise ApiError("/api/embeddings takes one text. Send several to /api/embed.", param="input")
        return options.model_copy(update={"normalize": takes_many}) if options.normalize is None else options

    async with addressed(request, exact_name=True) as (model, body):
        name = await body.model_name() or model.name
        if await _only_loads(request, model, body):
            return name, None
        result = await embed(request, model, body, parse)
    assert isinstance(result.options, OllamaEmbed)
    _keep(request, model, result.options.keep_alive)
    return name, result


async def embed_many(request: Request) -> Response:
    name, result = await _embed(request, takes_many=True)
    vectors = (each.tolist() for each in (result.vectors if result else ()))
    counts = durations(record_of(request)) | {"prompt_eval_count": result.tokens if result else 0}
    return json_response({"model": name, "embeddings": vectors} | counts)


async def embed_one(request: Request) -> Response:
    """Ollama's older route does not normalise, and indexes that were built with it expect that."""
    _, result = await _embed(request, takes_many=False)
    return json_response({"embedding": result.vectors[0].tolist() if result else []})


OLLAMA_API = Api(
    [
        Route("/api/chat", functools.partial(_generate, parse_chat), methods=["POST"]),
        Route("/api/generate", functools.partial(_generate, parse_generate), methods=["POST"]),
        Route("/api/embed", embed_many, methods=["POST"]),
        Route("/api/embeddings", embed_one, methods=["POST"]),
        Route("/api/tags", models.tags),
        Route("/api/ps", models.running),
        Route("/api/version", models.version),
        Route("/api/show", models.show, methods=["POST"]),
        Route("/api/pull", models.pull, methods=["POST"]),
        *(
            Route(f"/api/{name}", models.refuse_change, methods=["POST", "DELETE"])
            for name in ("create", "copy", "delete", "push")
        ),
    ],
    ollama_error_body,
    prefix="/api",
)
