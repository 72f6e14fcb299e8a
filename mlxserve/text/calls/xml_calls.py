"""The calls of Qwen3-Coder and Qwen3.5.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.text.calls.format import Call, CallFormat, as_json
from mlxserve.text.calls.json_calls import read_call_objects
from mlxserve.text.calls.json_text import escaped
from mlxserve.text.calls.scanner import MalformedError, Reading, Scanner
from mlxserve.text.calls.transcript import Ending, Transcript
from mlxserve.text.calls.xml_values import ANNOTATIONS, bare_strings, properties_of, types_of, value_json
from mlxserve.text.lark import Lark
from mlxserve.text.schema import part_of
from mlxserve.text.tools import Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END, f"\n{_FUNCTION_END}")
_NAME = re.compile(r"[^<>\n]*")
_OBJECT_KEYWORDS = ANNOTATIONS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}


class QwenXml(CallFormat):
    # Qwen3-Coder often leaves the outer tag out.
    openers = (_OPEN, _FUNCTION)
    tags = (_CLOSE, _FUNCTION_END, _PARAMETER, _PARAMETER_END)

    def read_calls(self, opener: str, reply: Transcript) -> Reading[None]:
        scanner = reply.scanner
        if opener == _OPEN and not (yield from scanner.accept_after_space(_FUNCTION)):
            yield from read_call_objects(reply)
        else:
            yield from _read_function(reply, (yield from _read_name(scanner)))
        yield from scanner.accept_after_space(_CLOSE)

    def write(self, calls: Sequence[Call]) -> str:
        def parameters(arguments: str) -> str:
            texts = {k: v if isinstance(v, str) else as_json(v) for k, v in json.loads(arguments).items()}
            return "".join(f"{_PARAMETER}{key}>\n{text}\n{_PARAMETER_END}\n" for key, text in texts.items())

        return "\n".join(
            f"{_OPEN}\n{_FUNCTION}{name}>\n{parameters(arguments)}{_FUNCTION_END}\n{_CLOSE}"
            for name, arguments in calls
        )

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        named = lark.either(
            lark.literal(f"{tool.name}>\n") + " " + _parameters_rule(lark, tool) for tool in tools
        )
        function = lark.rule(named + " " + lark.literal(f"{_FUNCTION_END}\n{_CLOSE}"))
        first = function if opener == _FUNCTION else lark.literal(f"\n{_FUNCTION}") + " " + function
        between = lark.literal(f"\n{_OPEN}\n{_FUNCTION}")
        return f"{first} ({between} {function})*" if parallel else first


def _read_name(scanner: Scanner) -> Reading[str]:
    name = yield from scanner.run(_NAME)
    yield from scanner.expect(">")
    return name.strip()


def _turn_ends(reply: Transcript) -> Reading[bool]:
    """Whether the model writes no more than a call's last tags, so that one which it forgot does no harm."""
    scanner = reply.scanner
    taken = yield from scanner.space()
    for tag in (_FUNCTION_END, _CLOSE):
        if (yield from scanner.accept(tag)):
            taken += tag + (yield from scanner.space())
    more = yield from scanner.peek()
    scanner.put_back(taken)
    return not more and reply.ending is Ending.TURN


def _read_function(reply: Transcript, name: str) -> Reading[None]:
    scanner = reply.scanner
    reply.name(name)
    reply.arguments("{")
    values: dict[str, str] = {}
    while (yield from scanner.accept_after_space(_PARAMETER)):
        key = yield from _read_name(scanner)
        reply.arguments(f"{', ' if values else ''}{as_json(key)}: ")
        values[key] = yield from _Value(reply, reply.tools[name], key).read()
    if not (
        (yield from scanner.accept_after_space(_FUNCTION_END)) or (values and (yield from _turn_ends(reply)))
    ):
        yield from scanner.space()
        if scanner.ends_within(_PARAMETER) or scanner.ends_within(_FUNCTION_END):
            yield from scanner.until((), len)
        raise MalformedError
    reply.arguments("}")
    reply.finish_call(values)


class _Value:
    """A string streams. Any other value waits for its end, since it may turn out not to be JSON."""

    def __init__(self, reply: Transcript, tool: Tool, key: str) -> None:
        self._reply = reply
        schema = properties_of(tool.parameters).get(key)
        self._types = types_of(schema, tool.parameters)
        self._quoted = _is_quoted(tool, schema)
        self._is_string = not self._quoted and self._types - {"null"} == {"string"}
        self._pieces: list[str] = []
        self._streams = False

    def read(self) -> Reading[str]:
        scanner = self._reply.scanner
        yield from scanner.accept("\n")
        while end := (yield from scanner.until(_VALUE_ENDS, self._add)):
            if (yield from self._ends_at(end)):
                text = "".join(self._pieces)
                self._reply.arguments('"' if self._streams else value_json(text, self._types, self._quoted))
                return text
            self._add(scanner.take(len(end)))
        if not self._streams:
            text = "".join(self._pieces)
            self._reply.arguments(f'"{escaped(text)}' if self._is_string else text)
        raise MalformedError

    def _ends_at(self, end: str) -> Reading[bool]:
        """Only what follows tells a closing tag from the same letters in a file, which stay unread."""
        scanner = self._reply.scanner
        if end.endswith(_FUNCTION_END):
            return (yield from _turn_ends(self._reply))
        taken = scanner.take(len(end)) + (yield from scanner.space())
        for tag in (_PARAMETER, _FUNCTION_END):
            if (yield from scanner.sees(tag)) or scanner.ends_within(tag):
                return True
        if not (ends := (yield from _turn_ends(self._reply))):
            scanner.put_back(taken)
        return ends

    def _add(self, text: str) -> None:
        if not text:
            return
        self._pieces.append(text)
        if self._streams:
            self._reply.arguments(escaped(text))
        elif self._is_string:
            begun = "".join(self._pieces)
            if "null" not in self._types or not ("null".startswith(begun) or "None".startswith(begun)):
                self._streams = True
                self._reply.arguments(f'"{escaped(begun)}')


def _is_quoted(tool: Tool, schema: Any) -> bool:
    """llguidance can hold a string to a format or a length only as JSON, so a strict tool has it quoted."""
    return tool.strict and not bare_strings(schema, tool.parameters)


def _parameters_rule(lark: Lark, tool: Tool) -> str:
    root = tool.parameters
    properties, required = properties_of(root), root.get("required", [])
    unplaced = [key for key in root if key not in _OBJECT_KEYWORDS]
    unplaced += [f"required: {key}" for key in required if key not in properties]
    unplaced += [
        f"the property {key!r}" for key in properties if not _NAME.fullmatch(key) or key != key.strip()
    ]
    if unplaced and tool.strict:
        raise UserError(
            f"The tool {tool.name!r} is strict, but this model writes calls as XML, where "
            f"{unplaced[0]} cannot be enforced. List every argument under properties, or turn strict off."
        )
    if "properties" not in root and not tool.strict:
        return lark.rule(f'({lark.literal(_PARAMETER)} /[^<>\\n]+/ ">\\n" {_any_text_rule(lark)})*')
    rules = []
    for key, schema in properties.items():
        value = _value_rule(lark, tool, schema)
        rules.append(f'({lark.literal(f"{_PARAMETER}{key}>")} "\\n" {value}){"" if key in required else "?"}')
    return lark.rule(" ".join(rules)) if rules else ""


def _any_text_rule(lark: Lark) -> str:
    return lark.rule(f'ANY "{_PARAMETER_END}"', "lazy") + ' "\\n"'


def _value_rule(lark: Lark, tool: Tool, schema: Mapping[str, Any]) -> str:
    types, bare = types_of(schema, tool.parameters), bare_strings(schema, tool.parameters)
    end = lark.literal(f"\n{_PARAMETER_END}\n")
    if isinstance(bare, list):
        return f"{lark.either(map(json.dumps, bare + ['null'] * ('null' in types)))} {end}"
    if _is_quoted(tool, schema) or (types and "string" not in types):
        return f"{lark.arguments(part_of(tool.parameters, schema))} {end}"
    return _any_text_rule(lark)
