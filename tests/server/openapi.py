"""Every route as OpenAPI, from the classes that read its requests. Run this to print it."""

import inspect
import json

from pydantic.json_schema import GenerateJsonSchema

from mlxserve.server.anthropic.request import CountRequest, MessageRequest
from mlxserve.server.app import create_app
from mlxserve.server.http.access import Access
from mlxserve.server.openai import chat, completions
from mlxserve.server.openai.embeddings import EmbeddingOptions
from mlxserve.server.openai.tokens import DetokenizeFields, TokenizeChat, TokenizeText
from mlxserve.server.responses.request import ResponseRequest

_BODIES = {
    "/v1/chat/completions": [chat.ChatOptions],
    "/v1/completions": [completions.CompletionOptions],
    "/v1/responses": [ResponseRequest],
    "/v1/messages": [MessageRequest],
    "/v1/messages/count_tokens": [CountRequest],
    "/v1/embeddings": [EmbeddingOptions],
    "/tokenize": [TokenizeText, TokenizeChat],
    "/detokenize": [DetokenizeFields],
}


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
_PROMPTS = {"anyOf": [_TEXTS, {"type": "array", "items": _TEXTS}]}
_NAMED_TOOL = _object(type={"const": "function"}, function=_object(name={"type": "string"}))
# What the validators that are plain functions take.
_TAKEN = {
    "_prompt_batch": _PROMPTS,
    "_inputs": _PROMPTS,
    "_tool_choice": {"anyOf": [{"enum": ["none", "auto", "required"]}, _NAMED_TOOL]},
}


class _Schemas(GenerateJsonSchema):
    """Also sees through `by_type`."""

    def function_plain_schema(self, schema):
        function = schema["function"]["function"]
        if function.__name__ in _TAKEN:
            return _TAKEN[function.__name__]
        known = inspect.getclosurevars(function).nonlocals
        kinds = known["kinds"] | ({"other": known["otherwise"]} if known["otherwise"] else {})
        return {"anyOf": [_typed(body_schema(fields), kind) for kind, fields in kinds.items()]}

    def function_before_schema(self, schema):
        return _TAKEN.get(schema["function"]["function"].__name__) or super().function_before_schema(schema)

    def default_schema(self, schema):
        return self.generate_inner(schema["schema"])


def _typed(schema, kind):
    properties = schema["properties"] | {"type": {"const": kind}}
    return schema | {"properties": properties, "required": sorted({"type", *schema.get("required", ())})}


def body_schema(fields):
    """With no $ref."""
    schema = fields.model_json_schema(schema_generator=_Schemas)
    definitions = schema.pop("$defs", {})

    def inlined(node):
        if isinstance(node, dict) and "$ref" in node:
            return inlined(definitions[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inlined(value) for key, value in node.items()}
        return [inlined(value) for value in node] if isinstance(node, list) else node

    return inlined(schema)


def operations():
    """Each method and path of the app, with the schema of its body or None."""
    for route in create_app([], None, Access()).routes:
        for method in sorted(set(getattr(route, "methods", None) or ["GET"]) - {"HEAD"}):
            bodies = [body_schema(fields) for fields in _BODIES[route.path]] if method == "POST" else None
            yield method, route.path_format, bodies and {"anyOf": bodies}


def document():
    paths = {}
    for method, path, schema in operations():
        operation = {"responses": {"default": {"description": "Any"}}}
        if schema:
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        if name := path.partition("{")[2].removesuffix("}"):
            parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [parameter]
        paths.setdefault(path, {})[method.lower()] = operation
    return {"openapi": "3.1.0", "info": {"title": "mlxserve", "version": "1"}, "paths": paths}


if __name__ == "__main__":
    print(json.dumps(document()))
