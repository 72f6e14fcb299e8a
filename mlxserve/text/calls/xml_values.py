"""Finds the type of each value in an XML call. Values are bare text there, so only the schema says."""

import ast
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from mlxserve.text.calls.json_text import sendable
from mlxserve.text.grammar.schema import resolve

Schema = Mapping[str, Any]

_JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Hand-written schemas often use Python's names, and Gemini's use capitals.
_TYPE_NAMES = {kind.__name__: name for kind, name in _JSON_TYPES.items()}
_STRING_KEYWORDS = frozenset({"maxLength", "minLength", "pattern"})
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
OBJECT_KEYWORDS = ANNOTATIONS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}
"""What a grammar can hold an object to when it lists the properties itself."""
# References may go round, or fan out.
_MAX_NODES = 2000
_MAX_DEPTH = 32


@dataclass(frozen=True)
class ValueType:
    """What a schema says of a value. It has no `types` if the schema does not say."""

    types: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()
    """Those that an enum or a const lists."""

    @property
    def is_string(self) -> bool:
        return self.types - {"null"} == {"string"}

    def json_of(self, text: str, quoted: bool = False) -> str:
        """Return the value as JSON. Text that is not of the type stays a string, for the client to judge."""
        if quoted or text not in self.strings:
            for parse in (json.loads, ast.literal_eval):  # templates show some values as Python prints them
                try:
                    value = parse(text.strip())
                    found, result = _JSON_TYPES[type(value)], sendable(value)
                except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
                    continue
                if quoted or (found != "string" and ("string" not in self.types or found in self.types)):
                    return result
        return json.dumps(text, ensure_ascii=False)


def _any_of(options: Iterable[ValueType]) -> ValueType:
    """Join the types of several branches. One that says nothing lacks the argument, and is passed over."""
    types, strings = set[str](), set[str]()
    for option in options:
        types |= option.types
        strings |= option.strings
    return ValueType(frozenset(types), frozenset(strings))


def _all_of(parts: list[ValueType]) -> ValueType:
    joined = _any_of(parts)
    return ValueType(joined.types.intersection(*(part.types for part in parts if part.types)), joined.strings)


def value_type(schema: Any, root: Schema) -> ValueType:
    """Return what a part of the schema `root` says of its value."""
    return _Walk(root, {}).value(schema)


def argument_type(parameters: Schema, key: str, given: Mapping[str, str]) -> ValueType:
    """Return the type of one argument. The texts `given` for the others choose among the branches."""
    found = _Walk(parameters, given).argument(key)
    return found if found.types or not given else _Walk(parameters, {}).argument(key)


class _Walk:
    """Follows a schema's combinators, and joins what each of the parts says."""

    def __init__(self, root: Schema, given: Mapping[str, str]) -> None:
        self._root = root
        self._given = given
        self._visits = 0

    def value(self, schema: Any) -> ValueType:
        return self._joined(schema, _own_type, {})

    def argument(self, key: str) -> ValueType:
        def own(node: Schema) -> ValueType:
            return _all_of([self.value(schema) for schema in _property_schemas(node, key)])

        found = self._joined(self._root, own, self._given)
        return found if found.types else self.value(self._root.get("unevaluatedProperties"))

    def _joined(
        self, node: Any, own: Callable[[Schema], ValueType], given: Mapping[str, str], depth: int = 0
    ) -> ValueType:
        self._visits += 1
        if not isinstance(node, Mapping) or self._visits > _MAX_NODES or depth > _MAX_DEPTH:
            return ValueType()
        choices = [[part] for part in self._parts(node)]
        choices += [
            [b for b in _list(node, key) if self._fits(b, given) is not False] for key in ("anyOf", "oneOf")
        ]
        holds = self._fits(node.get("if"), given)
        choices.append(
            [node.get(key) for key, barred in (("then", False), ("else", True)) if holds is not barred]
        )
        choices += [
            [part] for key, part in _map(node, "dependentSchemas").items() if not given or key in given
        ]
        said = [
            _any_of(self._joined(branch, own, given, depth + 1) for branch in branches)
            for branches in choices
        ]
        return _all_of([own(node), *said])

    def _parts(self, node: Schema) -> list[Any]:
        """Return the schemas that hold wherever this one does."""
        return [resolve(self._root, node.get("$ref")), *_list(node, "allOf")]

    def _fits(self, branch: Any, given: Mapping[str, str]) -> bool | None:
        """Judge a branch by its required keys and its constants. None if these do not decide."""
        if not given or not isinstance(branch, Mapping):
            return None
        verdicts: list[bool] = []
        for node in (branch, *self._parts(branch)):
            if not isinstance(node, Mapping):
                continue
            verdicts += [str(key) in given for key in _list(node, "required")]
            for key, schema in _map(node, "properties").items():
                if key in given and isinstance(schema, Mapping):
                    target = resolve(self._root, schema.get("$ref"))
                    if listed := _listed(target if isinstance(target, Mapping) else schema):
                        verdicts.append(
                            given[key] in listed or json.loads(ValueType().json_of(given[key])) in listed
                        )
        return all(verdicts) if verdicts else None


def _own_type(node: Schema) -> ValueType:
    declared = _list(node, "type") or ([node["type"]] if node.get("type") else [])
    types = {_TYPE_NAMES.get(name, name) for name in (str(name).lower() for name in declared)}
    if "number" in types:
        types.add("integer")
    if types and node.get("nullable") is True:
        types.add("null")
    listed = _listed(node)
    types = types or {_JSON_TYPES[type(value)] for value in listed}
    if not types and node.keys() & _STRING_KEYWORDS and not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        types = {"string"}
    return ValueType(frozenset(types), frozenset(value for value in listed if isinstance(value, str)))


def _property_schemas(node: Schema, key: str) -> list[Any]:
    schemas = [
        schema for pattern, schema in _map(node, "patternProperties").items() if _matches(pattern, key)
    ]
    if key in (properties := _map(node, "properties")):
        schemas.append(properties[key])
    return schemas or [node.get("additionalProperties")]


@functools.lru_cache(maxsize=256)
def _matches(pattern: str, key: str) -> bool:
    """Match with Pydantic's regexes, which take linear time. In `re`, a pattern could stall the server."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(key)
    except SchemaError:
        return False


def _list(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []


def _map(node: Schema, keyword: str) -> Schema:
    return value if isinstance(value := node.get(keyword), Mapping) else {}


def _listed(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema, "enum")


def properties_of(parameters: Schema) -> Schema:
    """Return the properties that a schema lists at its top."""
    return _map(parameters, "properties")


def bare_strings(schema: Any, root: Schema, depth: int = 0) -> list[str] | bool:
    """Return which strings a grammar can leave unquoted: all (True), those listed, or none (False)."""
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
        return False
    keywords = schema.keys() - ANNOTATIONS
    if keywords == {"$ref"}:
        return bare_strings(resolve(root, schema["$ref"]), root, depth + 1)
    if not value_type(schema, root).is_string:
        return False
    if keywords == {"anyOf"}:
        options = [option for option in schema["anyOf"] if option != {"type": "null"}]
        return len(options) == 1 and bare_strings(options[0], root, depth + 1)
    if keywords - {"type"} in ({"enum"}, {"const"}):
        return [value for value in _listed(schema) if isinstance(value, str)] or False
    return keywords == {"type"}
