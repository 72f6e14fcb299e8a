"""Turns the schemas that Pydantic and Zod write into ones that a grammar can hold."""

import functools
import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from mlxserve.text.grammar.schema import Lenient, grammar_fault, json_rule, size_fault, skipped_keywords

logger = logging.getLogger(__name__)

Schema = dict[str, Any]

# llguidance reads bounds as doubles, and this is the largest one that is within int64.
_LARGEST_INTEGER = 2**63 - 1024
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_ONE_SCHEMA = ("additionalItems", "additionalProperties", "items")
_LISTED_SCHEMAS = ("allOf", "anyOf", "items", "oneOf", "prefixItems")
_NAMED_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOGGED_CHARS = 300


def with_int64_bounds(schema: Mapping[str, Any]) -> Schema:
    """Narrow the ranges of integers to what llguidance can count. Whatever fits the result fits `schema`."""

    def narrow(node: Schema) -> None:
        if "integer" in (kind if isinstance(kind := node.get("type"), list) else [kind]):
            for keyword, sign in (*((k, -1) for k in _LOWER_BOUNDS), *((k, 1) for k in _UPPER_BOUNDS)):
                if isinstance(bound := node.get(keyword), int | float) and sign * bound > _LARGEST_INTEGER:
                    node[keyword] = sign * _LARGEST_INTEGER

    return dict(_rewritten(schema, narrow))


def loosened(schema: Mapping[str, Any]) -> Lenient:
    """Return the schema without what no grammar can hold, and log what that was.

    A schema that is wrong in itself, as with a $ref to nothing, stays wrong.
    """
    if size_fault(len(json.dumps(schema, ensure_ascii=False))):
        return Lenient(schema)
    left_out: set[str] = set()
    result = Lenient(_rewritten(with_int64_bounds(schema), lambda node: _loosen(node, left_out)))
    if skipped := sorted(left_out | skipped_keywords(result)):
        _warn_once(repr(skipped)[:_LOGGED_CHARS])
    return result


@functools.lru_cache(maxsize=64)
def _warn_once(keywords: str) -> None:
    """Log these keywords only once, since clients send the same schemas with every request."""
    logger.warning("A schema that is not strict has parts that no grammar can enforce: %s.", keywords)


def _rewritten(node: Any, change: Callable[[Schema], None]) -> Any:
    """Return a copy of a schema, with `change` applied to it and to each schema in it."""
    if not isinstance(node, Mapping):
        return node
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in _LISTED_SCHEMAS and isinstance(value, list):
            copy[keyword] = [_rewritten(child, change) for child in value]
        elif keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: _rewritten(child, change) for name, child in value.items()}
        elif keyword in _ONE_SCHEMA:
            copy[keyword] = _rewritten(value, change)
    change(copy)
    return copy


def _loosen(node: Schema, left_out: set[str]) -> None:
    """Remove the values that llguidance fails on. A keyword that it lacks, it skips by itself."""
    if isinstance(pattern := node.get("pattern"), str) and not _compiles(
        {"type": "string", "pattern": pattern}
    ):
        left_out.add("pattern")
        node["pattern"] = _without_look_around(pattern)
        if not _compiles({"type": "string", "pattern": node["pattern"]}):
            del node["pattern"]
    for keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"):
        kind = "integer" if node.get("type") == "integer" else "number"
        if type(number := node.get(keyword)) in (int, float) and not _compiles(
            {"type": kind, keyword: number}
        ):
            left_out.add(keyword)
            del node[keyword]
    patterns = node.get("patternProperties")
    if isinstance(patterns, Mapping) and not _compiles({"patternProperties": dict.fromkeys(patterns, True)}):
        left_out.add("patternProperties")
        del node["patternProperties"]
        # The keys that the patterns allowed must stay allowed.
        node["additionalProperties"] = {"anyOf": [*patterns.values(), node.get("additionalProperties", True)]}
    # Zod writes "no value" so. To skip it would allow every value.
    if node.get("not") == {}:
        del node["not"]
        node["allOf"] = [False]


def _compiles(schema: Schema) -> bool:
    return not grammar_fault(f"start: {json_rule(schema, {})}")


def _without_look_around(pattern: str) -> str:
    """Return the pattern without look-arounds. It still matches all that `pattern` does.

    That keeps a Decimal to digits, for example.
    """
    kept, depth = [], 0
    for token in _REGEX_TOKEN.findall(pattern):
        if token.startswith("(?") or (depth and token == "("):
            depth += 1
        elif depth:
            depth -= token == ")"
        else:
            kept.append(token)
    return "".join(kept)
