"""Reads the call formats that only mlx-lm has parsers for. They take a whole call, so these do not stream.

Those parsers trim values, end them at the first tag or brace in them, and skip what they cannot read. So we
take each value out first, give the parser a placeholder for it, and put the value into the parser's result.
"""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import re
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.text.calls.format import CallFormat, CallText
from mlxserve.text.calls.json_calls import call_object, object_rule, read_call_objects
from mlxserve.text.calls.json_text import sendable
from mlxserve.text.calls.scanner import MalformedError, Parsing, Scanner
from mlxserve.text.calls.transcript import Ending, Transcript
from mlxserve.text.calls.xml_text import ValueTags, keyed_tags, read_opening, read_value
from mlxserve.text.calls.xml_values import argument_type
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.tools import Tool

_PACKAGE = "_mlx_lm_tool_parsers"
_CDATA = re.compile(r"\s*<!\[CDATA\[(.*)\]\]>\s*", re.DOTALL)


def _named(tag: str, *call_ends: str) -> ValueTags:
    opening = re.compile(rf"""<{tag}\s+name\s*=\s*+["']?([^"'<>]*+)[^<>]*+>""")
    return ValueTags(f"<{tag} ", opening, f"</{tag}>", call_ends)


# The formats whose values are bare text between tags.
_VALUE_TAGS = {
    "longcat": keyed_tags("longcat_"),
    "minicpm5": _named("param", "</function>"),
    "minimax_m2": _named("parameter", "</invoke>", "</minimax:tool_call>"),
    "muse_spark": _named("atem:parameter", "</atem:invoke>", "</atem:function_calls>"),
    "kimi_k3": ValueTags(
        "<|open|>argument",
        re.compile(r'<\|open\|>argument key="([^"]*)"[^<>]*<\|sep\|>'),
        "<|close|>argument<|sep|>",
        ("<|close|>call<|sep|>", "<|close|>tools<|sep|>"),
    ),
}
# The strings of all other formats are quoted.
_QUOTES = ('"', "'")


@functools.cache
def _load(name: str) -> ModuleType:
    """Import one parser, in a package of its own. It is plain Python, but mlx_lm itself imports MLX."""
    found = importlib.util.find_spec("mlx_lm")
    spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    folders = found and found.submodule_search_locations
    spec.submodule_search_locations = [str(Path(folder, "tool_parsers")) for folder in folders or ()]
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
    try:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    except ImportError as error:
        raise UserError(
            f"mlx-lm's tool parser {name!r} cannot be loaded ({error}). "
            "Install mlxserve again, or pass --tool-call-parser hermes."
        ) from None


class _Values:
    """The values that were taken out of a call's text, by their placeholders."""

    def __init__(self) -> None:
        self._prefix = f"v{secrets.token_hex(8)}x"
        self._count = 0
        self._texts: dict[str, str] = {}
        self._bare: set[str] = set()

    def take_out(self, text: str, is_bare: bool = False) -> str:
        """Return the placeholder. A value that `is_bare` gets its type from the tool's schema."""
        self._count += 1
        placeholder = f"{self._prefix}{self._count}"
        self._texts[placeholder] = text
        if is_bare:
            self._bare.add(placeholder)
        return placeholder

    @property
    def any_left(self) -> bool:
        return bool(self._texts)

    def put_into(self, arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
        restored = self._restored(arguments)
        bare = {key: restored[key] for key, value in arguments.items() if str(value) in self._bare}
        for key, text in bare.items():
            restored[key] = json.loads(argument_type(tool.parameters, key, bare).json_of(text))
        return dict(restored)

    def _restored(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {self._restored(key): self._restored(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [self._restored(item) for item in node]
        return self._texts.pop(node, node) if isinstance(node, str) else node


class MlxLmFormat(CallFormat):
    """A format that one of mlx-lm's parsers reads.

    We have no grammar of these syntaxes, so under a grammar the model writes JSON between its own tags.
    """

    def __init__(self, name: str) -> None:
        module = _load(name)
        self._parse = module.parse_tool_call
        self._closer: str = module.tool_call_end
        self._value_tags = _VALUE_TAGS.get(name)
        self._has_cdata = name == "minicpm5"
        self.openers = (module.tool_call_start,)
        self.tags = (self._closer,)
        self.closers = {module.tool_call_start: self._closer}

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        if (yield from scanner.sees('{"name"')) or (yield from scanner.sees('[{"name"')):
            yield from read_call_objects(reply)
            yield from scanner.accept_after_space(self._closer)
            return
        pieces: list[str] = []
        values, tags = _Values(), self._value_tags
        starts = (tags.start,) if tags else _QUOTES
        while (
            marker := (yield from scanner.until((opener, self._closer, *starts), pieces.append))
        ) in starts:
            reply.has_body = True
            if tags:
                pieces.append((yield from self._read_tagged(reply, tags, values)))
            else:
                pieces.append((yield from _read_quoted(scanner, str(marker), values)))
        is_closed = yield from scanner.accept(self._closer)
        if not is_closed and (marker or reply.ending is not Ending.TURN):
            raise MalformedError
        for name, arguments in self._calls("".join(pieces), values, reply, is_closed):
            reply.name(name)
            reply.arguments(arguments)
            reply.finish_call()

    def _read_tagged(self, reply: Transcript, tags: ValueTags, values: _Values) -> Parsing[str]:
        """Read one argument, and return it as the parser is to see it."""
        opening = (yield from read_opening(reply.scanner, tags))[0]
        pieces: list[str] = []
        yield from read_value(reply, tags, pieces.append)
        text = "".join(pieces)
        if self._has_cdata and (wrapped := _CDATA.fullmatch(text)):
            text = wrapped[1]
        # Kimi K3 names each value's type itself.
        return opening + values.take_out(text, is_bare='type="string"' not in opening) + tags.closing

    def _calls(self, text: str, values: _Values, reply: Transcript, is_closed: bool) -> list[CallText]:
        try:
            found: Any = self._parse(text, [tool.for_template() for tool in reply.tools.values()])
            calls = []
            for call in found if isinstance(found, list) else [found]:
                name, arguments = call["name"], {**call["arguments"]}
                if not (name in reply.tools or arguments or is_closed):
                    raise MalformedError
                calls.append((name, sendable(values.put_into(arguments, reply.tool(name)))))
        except Exception as error:  # they raise whatever they run into
            raise MalformedError from error
        if not calls or values.any_left:
            raise MalformedError
        return calls

    def write(self, calls: Sequence[CallText]) -> str:
        return f"{self.openers[0]}[{', '.join(map(call_object, calls))}]{self._closer}"

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.rule(f"{object_rule(lark, tools)} {lark.literal(self._closer)}")
        return f"{call} ({lark.literal(opener)} {call})*" if parallel else call


def _read_quoted(scanner: Scanner, quote: str, values: _Values) -> Parsing[str]:
    """Read one string, and return it as the parser is to see it."""
    if (yield from scanner.sees(quote * 3)):
        quote *= 3
    pieces = [scanner.take(len(quote))]
    while (yield from scanner.until((quote, "\\"), pieces.append)) == "\\":
        pieces.append(scanner.take(1))
        yield from scanner.peek()
        pieces.append(scanner.take(1))
    literal = "".join(pieces) + (yield from scanner.expect(quote))
    try:
        text = json.loads(literal, strict=False)
    except ValueError:
        try:
            text = ast.literal_eval(literal if len(quote) > 1 else literal.replace("\n", "\\n"))
        except (ValueError, SyntaxError):
            raise MalformedError from None
    return f'"{values.take_out(text)}"'
