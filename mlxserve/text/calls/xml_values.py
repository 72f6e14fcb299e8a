"""In an XML call every value is bare text, so only the schema says what type it has."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from mlxserve.text.calls.json_text import sendable
from mlxserve.text.schema import resolve

_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
ANNOTATIONS = frozenset(
    {
        "$comment",
        "$schema",
        "default",
        "deprecated",
        "description",
        "examples",
        "readOnly",
        "title",
        "writeOnly",
    }
)
_MAX_NODES = 200


def properties_of(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    for node in (parameters, resolve(parameters, parameters.get("$ref"))):
        if isinstance(node, Mapping) and isinstance(properties := node.get("properties"), Mapping):
            return properties
    return {}


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    nodes = [schema]
    for _ in range(_MAX_NODES):  # references may go round
        if not nodes:
            break
        if not isinstance(node := nodes.pop(), Mapping):
            continue
        if declared := node.get("type"):
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
            continue
        types.update(*(_JSON_TYPES[type(value)] for value in _listed(node) or ()))
        nodes.append(resolve(root, node.get("$ref")))
        for key in ("anyOf", "oneOf", "allOf"):
            nodes += node[key] if isinstance(node.get(key), list) else ()
    return types


def _listed(schema: Mapping[str, Any]) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def bare_strings(schema: Any, root: Mapping[str, Any], depth: int = 0) -> list[str] | bool:
    """Which strings a grammar can leave unquoted: all (True), those listed, or none (False)."""
    if not isinstance(schema, Mapping) or depth > 10:
        return False
    keywords = schema.keys() - ANNOTATIONS
    if keywords == {"$ref"}:
        return bare_strings(resolve(root, schema["$ref"]), root, depth + 1)
    if types_of(schema, root) - {"null"} != {"string"}:
        return False
    if keywords == {"anyOf"}:
        options = [option for option in schema["anyOf"] if option != {"type": "null"}]
        return len(options) == 1 and bare_strings(options[0], root, depth + 1)
    if keywords - {"type"} in ({"enum"}, {"const"}):
        return [value for value in _listed(schema) or () if isinstance(value, str)] or False
    return keywords == {"type"}


def value_json(text: str, types: set[str], quoted: bool) -> str:
    """Text that is not of the wanted type stays a string, for the client to judge."""
    for parse in (json.loads, ast.literal_eval):  # templates show some values as Python prints them
        try:
            value = parse(text.strip())
            found = _JSON_TYPES[type(value)]
            result = sendable(value)
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
        if quoted or (found != {"string"} and ("string" not in types or found & types)):
            return result
    return json.dumps(text, ensure_ascii=False)
