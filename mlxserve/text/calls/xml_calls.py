"""Reads and enforces the formats whose values are bare text: that of Qwen3-Coder and Qwen3.5, and GLM's.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.text.calls.format import CallFormat, CallText, as_json
from mlxserve.text.calls.json_calls import read_call_objects
from mlxserve.text.calls.json_text import escaped
from mlxserve.text.calls.scanner import MalformedError, Parsing, Scanner
from mlxserve.text.calls.transcript import Ending, Transcript
from mlxserve.text.calls.xml_text import (
    ValueTags,
    keyed_tags,
    read_json_value,
    read_opening,
    read_value,
    turn_ends,
)
from mlxserve.text.calls.xml_values import (
    OBJECT_KEYWORDS,
    ValueType,
    argument_type,
    bare_strings,
    properties_of,
    value_type,
)
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.grammar.schema import part_of
from mlxserve.text.tools import Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_OPENING = re.compile(r"<parameter=([^<>\n]+)>\n")
_TAGS = ValueTags(_PARAMETER, _OPENING, _PARAMETER_END, (_FUNCTION_END, _CLOSE), padding="\n")
_NAME = re.compile(r"[^<>\n]*")
_GLM_NAME = re.compile(r"[^\s<>{\[]*")


@dataclass(frozen=True)
class _Layout:
    """How a template writes an argument. A grammar allows only this, though a reader forgives more."""

    tags: ValueTags
    key_end: str
    """What stands between the key and the value."""
    gap: str
    """What stands between the closing tag and the next tag."""

    @property
    def value_end(self) -> str:
        return self.tags.padding + self.tags.closing + self.gap

    def write(self, arguments: str) -> str:
        texts = {k: v if isinstance(v, str) else as_json(v) for k, v in json.loads(arguments).items()}
        return "".join(f"{self.tags.start}{k}{self.key_end}{v}{self.value_end}" for k, v in texts.items())


_QWEN = _Layout(_TAGS, key_end=">\n", gap="\n")


class QwenXml(CallFormat):
    """The format in which each argument is bare text between tags."""

    # Qwen3-Coder often leaves the outer tag out.
    openers = (_OPEN, _FUNCTION)
    inner_openers = (_FUNCTION,)
    closers = MappingProxyType({_OPEN: _CLOSE, _FUNCTION: _FUNCTION_END})
    tags = (_CLOSE, _FUNCTION_END, _PARAMETER, _PARAMETER_END)

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        if opener == _OPEN and not (yield from scanner.accept_after_space(_FUNCTION)):
            yield from read_call_objects(reply)
        else:
            yield from _read_function(reply, (yield from _read_name(scanner)), is_wrapped=opener == _OPEN)
        yield from scanner.accept_after_space(_CLOSE)

    def write(self, calls: Sequence[CallText]) -> str:
        return "\n".join(
            f"{_OPEN}\n{_FUNCTION}{name}>\n{_QWEN.write(arguments)}{_FUNCTION_END}\n{_CLOSE}"
            for name, arguments in calls
        )

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        named = lark.either(
            lark.literal(f"{tool.name}>\n<") + " " + _parameters_rule(lark, _QWEN, tool) for tool in tools
        )
        function = lark.rule(named + " " + lark.literal(f"{_FUNCTION_END[1:]}\n{_CLOSE}"))
        first = function if opener == _FUNCTION else lark.literal(f"\n{_FUNCTION}") + " " + function
        between = lark.literal(f"\n{_OPEN}\n{_FUNCTION}")
        return f"{first} ({between} {function})*" if parallel else first


class Glm(CallFormat):
    """The format of GLM-4.5 and later. Until 4.7, the templates put a line break between the tags."""

    openers = (_OPEN,)
    closers = MappingProxyType({_OPEN: _CLOSE})
    tags = (_CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, template: str) -> None:
        gap = "\n" if re.search(r"</arg_key>(\n|\\n)", template) else ""
        self._layout = _Layout(keyed_tags(), key_end=f"</arg_key>{gap}<arg_value>", gap=gap)

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        yield from scanner.space()
        if not (name := (yield from scanner.run(_GLM_NAME))):
            yield from read_call_objects(reply)
        else:
            reply.has_body = yield from scanner.sees_any((self._layout.tags.start, "{"))
            reply.name(name)
            yield from self._read_arguments(reply, reply.tool(name))
        yield from scanner.accept_after_space(_CLOSE)

    def _read_arguments(self, reply: Transcript, tool: Tool) -> Parsing[None]:
        scanner, tags = reply.scanner, self._layout.tags
        if (yield from scanner.sees_any(("{",))):  # some models slip into JSON behind the name
            yield from scanner.space()
            yield from reply.json_arguments()
            yield from reply.check_arguments_ended()
            reply.finish_call()
            return
        arguments = _Arguments(reply, self._layout, tool)
        while (yield from scanner.sees_any((tags.start,))):
            yield from scanner.space()
            yield from arguments.read((yield from read_opening(scanner, tags))[1].strip())
        yield from arguments.expect_end()
        arguments.finish()

    def write(self, calls: Sequence[CallText]) -> str:
        layout = self._layout
        return layout.gap.join(
            f"{_OPEN}{name}{layout.gap}{layout.write(text)}{_CLOSE}" for name, text in calls
        )

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        layout = self._layout
        named = lark.either(
            lark.spelled(f"{tool.name}{layout.gap}<") + " " + _parameters_rule(lark, layout, tool)
            for tool in tools
        )
        call = lark.rule(f"{named} {_after_bracket(lark, _CLOSE)}")
        return f"{call} ({lark.literal(layout.gap + _OPEN)} {call})*" if parallel else call


def _read_name(scanner: Scanner) -> Parsing[str]:
    name = yield from scanner.run(_NAME)
    yield from scanner.expect(">")
    return name.strip()


def _read_function(reply: Transcript, name: str, is_wrapped: bool) -> Parsing[None]:
    scanner = reply.scanner
    reply.has_body = yield from scanner.sees_any((_PARAMETER,))
    reply.name(name)
    arguments = _Arguments(reply, _QWEN, reply.tool(name))
    while (yield from scanner.accept_after_space(_PARAMETER)):
        yield from arguments.read((yield from _read_name(scanner)))
    yield from arguments.expect_end()
    yield from _check_call_ended(reply, is_wrapped)
    arguments.finish()


def _check_call_ended(reply: Transcript, is_wrapped: bool) -> Parsing[None]:
    """Raise MalformedError if the function may only have seemed to end, at tags within a file's text."""
    scanner = reply.scanner
    if (yield from scanner.sees_any((_CLOSE,))) or (yield from turn_ends(reply, _TAGS)):
        return
    with scanner.looking_ahead():
        yield from scanner.accept_after_space(_OPEN)
        if (yield from scanner.sees_any((_FUNCTION,))):
            return
        yield from scanner.until((), len)
    if reply.ending is not Ending.TURN:
        yield from scanner.until((), len)
        raise MalformedError
    if is_wrapped:
        raise MalformedError


class _Arguments:
    """Writes a call's arguments as JSON.

    A string streams. Any other value waits for its end, since it may turn out not to be JSON. One that may
    or may not be a string waits for the call's end, since a later argument can choose the schema's branch.
    """

    def __init__(self, reply: Transcript, layout: _Layout, tool: Tool) -> None:
        self._texts: dict[str, str] = {}
        self._layout = layout
        self._reply = reply
        self._tool = tool
        self._waiting: list[str] = []
        self._separator = ""
        reply.arguments("{")

    def read(self, key: str) -> Parsing[None]:
        kind = argument_type(self._tool.parameters, key, {})
        is_quoted = self._is_quoted(key)
        waits = bool(self._waiting) or ("string" in kind.types and not kind.is_string and not is_quoted)
        pieces: list[str] = []
        streams = False

        def add(text: str) -> None:
            nonlocal streams
            pieces.append(text)
            if streams:
                self._reply.arguments(escaped(text))
            elif kind.is_string and not (is_quoted or waits) and _is_not_null(begun := "".join(pieces), kind):
                streams = True
                self._write(key, f'"{escaped(begun)}')

        tags = self._layout.tags
        yield from self._reply.scanner.accept(tags.padding)
        is_json = is_quoted or (kind.types and "string" not in kind.types)
        if not (is_json and (yield from read_json_value(self._reply.scanner, tags, add))):
            yield from read_value(self._reply, tags, add, gap=self._layout.gap if self._tool.strict else None)
        text = "".join(pieces)
        if self._texts.setdefault(key, text) != text:
            raise MalformedError  # a client would keep one of the two, which may be half of a file
        if streams:
            self._reply.arguments('"')
        elif waits:
            self._waiting.append(key)
        else:
            self._write(key, kind.json_of(text, is_quoted))

    def expect_end(self) -> Parsing[None]:
        """Take the tag that follows the last argument. A model that ends its turn may leave it out."""
        scanner, tags = self._reply.scanner, self._layout.tags
        if (yield from scanner.accept_after_space(tags.call_ends[0])):
            return
        if not (self._texts and (yield from turn_ends(self._reply, tags))):
            yield from scanner.space()
            if scanner.ends_within(tags.start) or scanner.ends_within(tags.call_ends[0]):
                yield from scanner.until((), len)
            raise MalformedError

    def finish(self) -> None:
        for key in self._waiting:
            kind = argument_type(self._tool.parameters, key, self._texts)
            self._write(key, kind.json_of(self._texts[key], self._is_quoted(key)))
        self._reply.arguments("}")
        self._reply.finish_call(self._texts)

    def _is_quoted(self, key: str) -> bool:
        return _is_quoted(self._tool, properties_of(self._tool.parameters).get(key))

    def _write(self, key: str, value: str) -> None:
        self._reply.arguments(f"{self._separator}{as_json(key)}: ")
        self._reply.arguments(value)
        self._separator = ", "


def _is_not_null(begun: str, kind: ValueType) -> bool:
    may_be_null = "null" in kind.types and ("null".startswith(begun) or "None".startswith(begun))
    return bool(begun) and not may_be_null


def _is_quoted(tool: Tool, schema: Any) -> bool:
    """Return whether a string is written as JSON, the only form whose format llguidance can enforce."""
    return tool.strict and not bare_strings(schema, tool.parameters)


def _parameters_rule(lark: Lark, layout: _Layout, tool: Tool) -> str:
    """Return the grammar of a tool's arguments.

    Each tag's "<" belongs to the rule before it, since only that tells a value's end from its text.
    """
    root = tool.parameters
    properties, required = properties_of(root), root.get("required", [])
    unplaced = [key for key in root if key not in OBJECT_KEYWORDS]
    unplaced += [f"required: {key}" for key in required if key not in properties]
    unplaced += [
        f"the property {key!r}" for key in properties if not _NAME.fullmatch(key) or key != key.strip()
    ]
    if unplaced and tool.strict:
        raise UserError(
            f"The tool {tool.name!r} is strict, but this model writes calls as XML, where "
            f"{unplaced[0]} cannot be enforced. List every argument under properties, or turn strict off."
        )
    start, key_end = _after_bracket(lark, layout.tags.start), lark.spelled(layout.key_end)
    if not tool.strict and (unplaced or root.get("additionalProperties", True) is not False):
        return lark.rule(f"({start} /[^<>\\n]+/ {key_end} {_any_text_rule(lark, layout)})*")
    rules = []
    for key, schema in properties.items():
        opening = json.dumps(f"{layout.tags.start[1:]}{key}{layout.key_end}")
        value = _value_rule(lark, layout, tool, schema)
        rules.append(f"({opening} {value}){'' if key in required else '?'}")
    return lark.rule(" ".join(rules)) if rules else ""


def _after_bracket(lark: Lark, tag: str) -> str:
    """Return the grammar of a tag whose "<" the rule before it has matched."""
    return lark.spelled(tag).replace("<", "", 1)


def _any_text_rule(lark: Lark, layout: _Layout) -> str:
    """Return the grammar of any text up to a closing tag that another tag follows.

    A closing tag of an argument that opened within the text does not end it.
    """
    opening = "/" + layout.tags.opening.pattern.replace("/", r"\/") + "/"
    closing = lark.spelled(layout.tags.closing)
    plain = lark.terminal(f"ANY & ~(ANY {opening} ANY)")
    inner = lark.terminal(f"{opening} (ANY & ~(ANY {closing} ANY)) {closing}")
    return lark.rule(f"({plain} {inner})* {plain} {closing} {json.dumps(layout.gap + '<')}", "lazy")


def _value_rule(lark: Lark, layout: _Layout, tool: Tool, schema: Mapping[str, Any]) -> str:
    types, bare = value_type(schema, tool.parameters).types, bare_strings(schema, tool.parameters)
    end = lark.spelled(f"{layout.value_end}<")
    if isinstance(bare, list):
        return f"{lark.either(map(json.dumps, bare + ['null'] * ('null' in types)))} {end}"
    if _is_quoted(tool, schema) or (types and "string" not in types):
        return f"{lark.arguments(part_of(tool.parameters, schema))} {end}"
    return _any_text_rule(lark, layout)
