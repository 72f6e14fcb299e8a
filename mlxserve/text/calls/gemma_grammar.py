"""Turns a tool's schema into the grammar of its arguments in Gemma's syntax.

llguidance compiles schemas only to JSON, which the model was not trained to write in a call. So the usual
shapes are put together here. Any other part of a strict schema is written as JSON, which the reader takes.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from mlxserve.text.calls.json_text import SCALAR
from mlxserve.text.calls.xml_values import (
    ANNOTATIONS,
    OBJECT_KEYWORDS,
    Schema,
    bare_strings,
    properties_of,
    value_type,
)
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.grammar.schema import part_of, resolve
from mlxserve.text.tools import Tool

BEFORE_STRING = (":", "[", ",")
"""Within a string, a quote behind one of these opens a quotation, which the next quote closes."""

_BARE_KEY = r'[^:,{}<"\s]([^:,{}<\n]*[^:,{}<\s])?'
_URL_REST = r"(:\/[^:,{}<\s]*)?"
_JSON_KEY = r'"([^"\\\x00-\x1f]|\\["\\nrt])*"'
_ARRAY_KEYWORDS = ANNOTATIONS | {"type", "items", "minItems", "maxItems"}
_SCALAR_TYPES = frozenset({"boolean", "integer", "null", "number"})
# References may go round, or fan out.
_MAX_NODES = 2000
_MAX_DEPTH = 16


class ArgumentRules:
    """Builds the rules for one tool."""

    def __init__(self, lark: Lark, quote: str, tool: Tool) -> None:
        self._lark = lark
        self._quote = quote
        self._root = tool.parameters
        self._is_strict = tool.strict
        self._visits = 0
        self._string = self._string_terminal()
        self._any_value = lark.recursive(
            "gemma_value",
            lambda own: f"{self._string} | /{SCALAR.pattern}/ | {self._map(own)} | {self._list(own)}",
        )

    def arguments(self) -> str:
        return self._object(self._root, ()) or (
            self._lark.arguments(self._root) if self._is_strict else self._map(self._any_value)
        )

    def _string_terminal(self) -> str:
        """Return the grammar of a string, with only those quotes in it that the reader takes for text."""
        lark, quote = self._lark, self._lark.spelled(self._quote)
        text = lark.terminal(f"ANY & ~(ANY {quote} ANY)")
        opens = f"ANY ({' | '.join(map(json.dumps, BEFORE_STRING))})"
        quotation = rf"({text} & ({opens})) {quote} ({text} & ~(/\s*[,}}\]]/ ANY)) {quote}"
        mention = rf"({text} & ~({opens})) {quote} /\s*[^\s,}}\]:\[<]/"
        return lark.terminal(f"{quote} ({quotation} | {mention})* {text} {quote}")

    def _value(self, schema: Any, path: tuple[int, ...]) -> str:
        """Return the grammar of a value. `path` identifies the schemas that it stands within."""
        self._visits += 1
        if schema is True or (isinstance(schema, Mapping) and not schema.keys() - ANNOTATIONS):
            return self._any_value
        has_room = id(schema) not in path and len(path) < _MAX_DEPTH and self._visits < _MAX_NODES
        if has_room and isinstance(schema, Mapping) and (rule := self._native(schema, (*path, id(schema)))):
            return rule
        kind = value_type(schema, self._root)
        if self._is_strict or (kind.types and kind.types <= _SCALAR_TYPES):
            return self._lark.arguments(part_of(self._root, schema))
        return self._or_null(self._string, schema) if kind.is_string else self._any_value

    def _native(self, schema: Schema, path: tuple[int, ...]) -> str | None:
        """Return the grammar of a value in Gemma's syntax, or None if that cannot hold the schema."""
        keywords, types = schema.keys() - ANNOTATIONS, value_type(schema, self._root).types - {"null"}
        if keywords == {"$ref"} and (target := resolve(self._root, schema["$ref"])) is not None:
            return self._value(target, path)
        if keywords == {"anyOf"}:
            return self._lark.either(self._value(option, path) for option in schema["anyOf"])
        rule = None
        if (bare := bare_strings(schema, self._root)) is True:
            rule = self._string
        elif bare and not any(self._quote in text for text in bare):
            rule = self._lark.either(map(self._quoted, bare))
        elif types == {"object"}:
            rule = self._object(schema, path)
        elif types == {"array"} and schema.keys() <= _ARRAY_KEYWORDS and schema.get("maxItems") != 0:
            item = self._value(schema.get("items", True), path)
            rule = self._list(item, int(schema.get("minItems", 0)), schema.get("maxItems"))
        return rule and self._or_null(rule, schema)

    def _or_null(self, rule: str, schema: Schema) -> str:
        is_listed = None in schema.get("enum", [schema.get("const")])
        is_nullable = is_listed and "null" in value_type(schema, self._root).types
        return self._lark.either([rule, '"null"']) if is_nullable else rule

    def _quoted(self, text: str) -> str:
        return self._lark.spelled(self._quote + text + self._quote)

    def _list(self, item: str, least: int = 0, most: float | None = None) -> str:
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return self._lark.rule(f'"[" ({item} {more}){"" if least else "?"} "]"')

    def _map(self, value: str) -> str:
        member = self._lark.rule(f"/({_BARE_KEY}{_URL_REST}|{_JSON_KEY}):/ {value}")
        return self._lark.rule(f'"{{" ({member} ("," {member})*)? "}}"')

    def _object(self, schema: Schema, path: tuple[int, ...]) -> str | None:
        properties, required = properties_of(schema), schema.get("required", [])
        others = schema.get("additionalProperties", not properties)
        if not (schema.keys() <= OBJECT_KEYWORDS and all(key in properties for key in required)):
            return None
        if others is not False:
            return None if properties else self._map(self._value(others, path))
        # Each rule is for the members from one key on: `first` if none came before, and `rest` otherwise.
        first = rest = '"}"'
        # The template sorts the keys in this way, so the model has learnt to.
        for key in sorted(properties, key=str.lower, reverse=True):
            if properties[key] is False:
                continue
            name = json.dumps(key) if not re.fullmatch(_BARE_KEY, key) else key
            member = f"{json.dumps(f'{name}:')} {self._value(properties[key], path)}"
            if key in required:
                first, rest = self._lark.rule(f"{member} {rest}"), self._lark.rule(f'"," {member} {rest}')
            else:
                first = self._lark.rule(f"{member} {rest} | {first}")
                rest = self._lark.rule(f'("," {member})? {rest}')
        return self._lark.rule(f'"{{" {first}')
