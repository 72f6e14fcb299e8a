"""Decides whether llguidance can enforce a JSON schema, and says why if it cannot."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLTokenizer

# Enough to indent. Given no bound, a small model writes whitespace until it runs out of tokens.
ANSWER_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
# On one line, as templates show calls.
ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ERROR_PREFIX = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_QUOTED_GRAMMAR = re.compile(r"\n +\d+ \| .*", re.DOTALL)
_QUOTED_ERROR_CHARS = 500
# llguidance follows references by recursion. Near 2,000 levels it overflows an 8 MiB stack, which ends
# the whole process.
_MAX_REFERENCE_LEVELS = 1000
MAX_FORMAT_CHARS = 1 << 17
"""Of a schema, a regex or a list of choices. Compiling takes seconds beyond this."""
# The time for a token's mask grows with the square of this, and the whole batch waits for it.
_MAX_OPTIONAL_PROPERTIES = 1024
_CACHED_SCHEMA_CHARS = 1 << 15
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})
_NAMED_SCHEMAS = frozenset({"$defs", "definitions", "patternProperties", "properties"})


class Lenient(dict[str, Any]):
    """A schema whose keywords are skipped where llguidance lacks them."""


def json_rule(schema: Mapping[str, Any], spacing: Mapping[str, Any]) -> str:
    # Without general escapes, a model that begins \u00fc is forced on to a control character.
    options = {**spacing, "lenient": isinstance(schema, Lenient), "json_allow_general_unicode_escapes": True}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def grammar_fault(grammar: str) -> str | None:
    """Return why a grammar does not compile, or None. That takes a while, but releases the GIL."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if not is_error:
        return None
    return _QUOTED_GRAMMAR.sub("", _ERROR_PREFIX.sub("", messages[0]))[:_QUOTED_ERROR_CHARS].strip()


def skipped_keywords(schema: Lenient) -> set[str]:
    """Return what llguidance leaves unenforced in a schema that it can compile."""
    is_too_wide = _most_optional_properties(schema) > _MAX_OPTIONAL_PROPERTIES
    if is_too_wide or _reference_levels(schema) > _MAX_REFERENCE_LEVELS:
        return set()
    is_error, warnings = LLMatcher.validate_grammar_with_warnings(f"start: {json_rule(schema, {})}")
    return set() if is_error else {warning.partition(", falling back")[0] for warning in warnings}


def can_begin(grammar: str) -> bool:
    """Return whether any text matches. Validation does not show that, but the first mask does."""
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtension")


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def size_fault(size_chars: int) -> str | None:
    is_over = size_chars > MAX_FORMAT_CHARS
    return f"it has {size_chars:,} characters, and the most is {MAX_FORMAT_CHARS:,}" if is_over else None


def schema_fault(schema: Mapping[str, Any]) -> str | None:
    """Return why the schema cannot be enforced, or None."""
    text = json.dumps(schema, ensure_ascii=False)
    if fault := size_fault(len(text)):
        return fault
    return (_recent_fault if len(text) <= _CACHED_SCHEMA_CHARS else _fault)(text, isinstance(schema, Lenient))


def _fault(text: str, lenient: bool) -> str | None:
    schema = Lenient(json.loads(text)) if lenient else json.loads(text)
    if _reference_levels(schema) > _MAX_REFERENCE_LEVELS:
        return "it refers to too many definitions through $ref"
    if (optional := _most_optional_properties(schema)) > _MAX_OPTIONAL_PROPERTIES:
        return (
            f"one object has {optional:,} properties that are not required, and the most is "
            f"{_MAX_OPTIONAL_PROPERTIES:,}"
        )
    grammar = f"start: {json_rule(schema, ANSWER_SPACING)}"
    if fault := grammar_fault(grammar):
        return fault
    if endless := _endless_reference(schema):
        return (
            f"the $ref {endless[:_QUOTED_ERROR_CHARS]!r} leads only to itself, so its value could never end"
        )
    return None if can_begin(grammar) else "no value can begin under it, as when a $ref leads only to itself"


# An agent sends the same tools at every turn.
_recent_fault = functools.lru_cache(maxsize=512)(_fault)


def resolve(root: Mapping[str, Any], reference: Any) -> Any:
    """Return the target of a JSON pointer into `root`. None for any other reference."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        children = {str(i): child for i, child in enumerate(node)} if isinstance(node, list) else node
        node = (
            children.get(step.replace("~1", "/").replace("~0", "~"))
            if isinstance(children, Mapping)
            else None
        )
    return node


def part_of(root: Mapping[str, Any], part: Any) -> Mapping[str, Any]:
    """Return a part of a schema as a schema of its own, in which references still find their targets."""
    whole = {"allOf": [part]}
    if any(_references(part)):
        # In JSON text, these letters can only be a key and the start of its value.
        whole = json.loads(
            json.dumps(whole | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        )
    return Lenient(whole) if isinstance(root, Lenient) else whole


def _references(node: Any) -> Iterator[str]:
    """Yield the references that a schema uses, and so not those in its definitions."""
    if isinstance(node, list):
        for child in node:
            yield from _references(child)
    elif isinstance(node, Mapping):
        for key, child in node.items():
            if key == "$ref" and isinstance(child, str):
                yield child
            elif key not in _DATA_KEYWORDS | {"$defs", "definitions"}:
                named = key in _NAMED_SCHEMAS and isinstance(child, Mapping)
                yield from _references(list(child.values()) if named else child)


def _endless_reference(root: Mapping[str, Any]) -> str | None:
    """Find a reference that can never end. A model would be stuck there, or nest until its limit."""
    targets: dict[str, Any] = {}
    waiting = list(_references(root))
    while waiting:
        if (reference := waiting.pop()) not in targets:
            targets[reference] = resolve(root, reference)
            waiting += _references(targets[reference])
    endless = set(targets)
    while True:
        before = len(endless)
        for reference in reversed(targets):
            if reference in endless and _can_end(targets[reference], endless):
                endless.remove(reference)
        if len(endless) == before:
            return next((reference for reference in reversed(targets) if reference in endless), None)


def _can_end(node: Any, endless: set[str]) -> bool:
    if not isinstance(node, Mapping):
        return True

    def listed(key: str) -> list[Any]:
        return node[key] if isinstance(node.get(key), list) else []

    needed = list(listed("allOf"))
    if node.get("type") == "object" and isinstance(properties := node.get("properties"), Mapping):
        needed += [properties.get(str(key)) for key in listed("required")]
    if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
        needed.append(node.get("items"))
    choices = [options for key in ("anyOf", "oneOf") if (options := listed(key))]
    return (
        str(node.get("$ref")) not in endless
        and all(_can_end(child, endless) for child in needed)
        and all(any(_can_end(option, endless) for option in options) for options in choices)
    )


def _most_optional_properties(node: Any) -> int:
    """Return the most that any one object in the schema has."""
    if isinstance(node, list):
        return max(map(_most_optional_properties, node), default=0)
    if not isinstance(node, Mapping):
        return 0
    properties, required = node.get("properties"), node.get("required")
    names = set(properties) if isinstance(properties, Mapping) else set()
    names -= set(map(str, required)) if isinstance(required, list) else set()
    return max(len(names), _most_optional_properties(list(node.values())))


def _reference_levels(schema: Mapping[str, Any]) -> int:
    """Return a bound on the nesting through references. A chain enters each target at most once."""
    deepest: dict[tuple[int, str], int] = {}

    def visit(node: Any, depth: int, scope: int) -> None:
        if isinstance(node, Mapping):
            # Under another id, the same reference names another target.
            if isinstance(node.get("$id", node.get("id")), str):
                scope = id(node)
            if isinstance(target := node.get("$ref"), str):
                deepest[scope, target] = max(depth, deepest.get((scope, target), 0))
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            visit(child, depth + 1, scope)

    visit(schema, 0, 0)
    return sum(deepest.values())
