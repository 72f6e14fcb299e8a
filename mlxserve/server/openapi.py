"""Serves GET /openapi.json, which is made from the routes and the classes that read their requests."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlxserve.core.version import __version__
from mlxserve.server.anthropic.request import CountRequest, MessageRequest
from mlxserve.server.http.body_limits import Addressed
from mlxserve.server.http.streaming import Json
from mlxserve.server.infill import InfillOptions
from mlxserve.server.ollama.models import NamedModel, refuse_change
from mlxserve.server.ollama.request import OllamaChat, OllamaGenerate
from mlxserve.server.ollama.routes import OllamaEmbed
from mlxserve.server.openai.chat import ChatOptions
from mlxserve.server.openai.completions import CompletionOptions
from mlxserve.server.openai.embeddings import EmbeddingOptions
from mlxserve.server.openai.tokens import DetokenizeFields, TokenizeChat, TokenizeText
from mlxserve.server.parsing.body import RequestFields
from mlxserve.server.rerank import RERANK_PATHS, RerankOptions
from mlxserve.server.responses.request import ResponseRequest

_BODIES: dict[str, list[type[RequestFields]]] = {
    "/v1/chat/completions": [ChatOptions],
    "/v1/completions": [CompletionOptions],
    "/v1/responses": [ResponseRequest],
    "/v1/messages": [MessageRequest],
    "/v1/messages/count_tokens": [CountRequest],
    "/v1/embeddings": [EmbeddingOptions],
    **{path: [RerankOptions] for path in RERANK_PATHS},
    "/tokenize": [TokenizeText, TokenizeChat],
    "/detokenize": [DetokenizeFields],
    "/infill": [InfillOptions],
    "/models/load": [Addressed],
    "/models/unload": [Addressed],
    "/api/chat": [OllamaChat],
    "/api/generate": [OllamaGenerate],
    "/api/embed": [OllamaEmbed],
    "/api/embeddings": [OllamaEmbed],
    "/api/show": [NamedModel],
    "/api/pull": [NamedModel],
}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
_PROMPTS = {"anyOf": [_TEXTS, {"type": "array", "items": _TEXTS}]}
_NAMED_TOOL = _object(type={"const": "function"}, function=_object(name={"type": "string"}))
# What the validators that are plain functions take.
_TAKEN: dict[str, Json] = {
    "_prompt_batch": _PROMPTS,
    "as_inputs": _PROMPTS,
    "_tool_choice": {"anyOf": [{"enum": ["none", "auto", "required"]}, _NAMED_TOOL]},
}


class _Schemas(GenerateJsonSchema):
    """Also sees through `by_type`."""

    def function_plain_schema(self, schema: Any) -> Json:
        function = schema["function"]["function"]
        if function.__name__ in _TAKEN:
            return _TAKEN[function.__name__]
        known = inspect.getclosurevars(function).nonlocals
        kinds = known["kinds"] | ({"other": known["otherwise"]} if known["otherwise"] else {})
        return {"anyOf": [_typed(body_schema(fields), kind) for kind, fields in kinds.items()]}

    def function_before_schema(self, schema: Any) -> Json:
        return _TAKEN.get(schema["function"]["function"].__name__) or super().function_before_schema(schema)

    def default_schema(self, schema: Any) -> Json:
        return self.generate_inner(schema["schema"])


def _typed(schema: Json, kind: str) -> Json:
    properties = schema["properties"] | {"type": {"const": kind}}
    return schema | {"properties": properties, "required": sorted({"type", *schema.get("required", ())})}


@functools.cache
def body_schema(fields: type[RequestFields]) -> Any:
    """Return a class's schema, with no $ref in it."""
    schema = fields.model_json_schema(schema_generator=_Schemas)
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return inlined(definitions[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inlined(value) for key, value in node.items()}
        return [inlined(value) for value in node] if isinstance(node, list) else node

    return inlined(schema)


def operations(routes: Sequence[Route]) -> Iterator[tuple[str, str, Json | None]]:
    """Yield each method and path that the server implements, with the schema of any body."""
    for route in (each for each in routes if each.endpoint is not refuse_change):
        for method in sorted(set(route.methods or ["GET"]) - {"HEAD"}):
            bodies = _BODIES[route.path] if method == "POST" else None
            named = (_with_model(body_schema(fields)) for fields in bodies or ())
            yield method, route.path_format, {"anyOf": list(named)} if bodies else None


def _with_model(schema: Json) -> Json:
    """The model is read before the other fields are, so most classes lack it."""
    return schema | {"properties": {"model": {"type": "string"}} | schema["properties"]}


async def openapi(request: Request) -> Response:
    paths: dict[str, Json] = {}
    for method, path, schema in operations(request.app.routes):
        operation: Json = {"responses": {"default": {"description": "See the manual's page on the API."}}}
        if schema:
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        if name := path.partition("{")[2].removesuffix("}"):
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            ]
        paths.setdefault(path, {})[method.lower()] = operation
    return JSONResponse(
        {"openapi": "3.1.0", "info": {"title": "mlxserve", "version": __version__}, "paths": paths}
    )
