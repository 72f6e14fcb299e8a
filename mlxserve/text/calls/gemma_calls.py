"""Reads the calls of Gemma 4 and FunctionGemma.

<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,{KEY:true}]}<tool_call|>

The arguments are JSON, except that keys are bare and strings stand unescaped between two quote tags. JSON's
own strings are read too: models slip into them, and a grammar uses them where it cannot hold a bare one.
"""

import json
import re
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from mlxserve.text.calls.format import CallFormat, CallText, as_json
from mlxserve.text.calls.gemma_grammar import BEFORE_STRING, ArgumentRules
from mlxserve.text.calls.json_calls import read_call_objects
from mlxserve.text.calls.json_text import SCALAR, WORD, JsonText, escaped, read_string
from mlxserve.text.calls.scanner import Emit, MalformedError, Parsing
from mlxserve.text.calls.transcript import Transcript
from mlxserve.text.calls.xml_values import ValueType, argument_type
from mlxserve.text.grammar.lark import Lark
from mlxserve.text.thinking_tags import GEMMA4
from mlxserve.text.tools import Tool

_CALL = "call:"
_NAME = re.compile(r"[^\s<{]*")
_KEY = re.compile(r"[^:,{}<\n]*")
_KEY_AFTER_COLON = re.compile(r"[^:,{}<\s]*")
# The first templates showed some values as Python prints them.
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


class Gemma(CallFormat):
    """Gemma 4's format."""

    opener, closer, quote = "<|tool_call>", "<tool_call|>", '<|"|>'
    # The model ends its turn by opening the first result.
    end_tags = ("<|tool_response>",)

    def __init__(self) -> None:
        self.openers, self.tags = (self.opener,), (self.closer, self.quote)
        self.closers = MappingProxyType({self.opener: self.closer})
        self.special_tags = (*self.call_tags, *self.end_tags, "<tool_response|>", GEMMA4.open, GEMMA4.close)

    def read_calls(self, opener: str, reply: Transcript) -> Parsing[None]:
        scanner = reply.scanner
        if not (yield from scanner.sees_any((_CALL,))):
            yield from read_call_objects(reply)
        while (yield from scanner.accept_after_space(_CALL)):
            name = yield from scanner.run(_NAME)
            yield from scanner.space()
            reply.has_body = yield from scanner.sees("{")
            reply.name(name)
            if not reply.has_body:
                raise MalformedError
            yield from _Arguments(self, reply, reply.tool(name)).read()
            reply.finish_call()
        yield from scanner.accept_after_space(self.closer)

    def write(self, calls: Sequence[CallText]) -> str:
        return "".join(
            f"{self.opener}{_CALL}{name}{self._written(json.loads(arguments))}{self.closer}"
            for name, arguments in calls
        )

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._written(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else as_json(value)

    def calls_rule(self, lark: Lark, opener: str, tools: Sequence[Tool], parallel: bool) -> str:
        named = lark.either(
            f"{json.dumps(_CALL + tool.name)} {ArgumentRules(lark, self.quote, tool).arguments()}"
            for tool in tools
        )
        call = lark.rule(f"{named} {lark.literal(self.closer)}")
        return f"{call} ({lark.literal(opener)} {call})*" if parallel else call


class FunctionGemma(Gemma):
    """The same syntax with other tags."""

    opener, closer, quote = "<start_function_call>", "<end_function_call>", "<escape>"
    end_tags = ("<start_function_response>",)


class _Arguments(JsonText):
    """Passes one call's arguments on as JSON.

    A string may hold the quote tag, or a whole example of a call. So the tag ends a string only where the
    call's syntax goes on behind it, and not if it closes a quotation that opened within the string.
    """

    def __init__(self, syntax: Gemma, reply: Transcript, tool: Tool) -> None:
        super().__init__(reply.scanner, reply.arguments)
        self._syntax = syntax
        self._reply = reply
        self._tool = tool
        self._brackets: list[str] = []  # the one that will close each open container
        self._keys: set[str] = set()
        self._key = ""

    def read(self) -> Parsing[None]:
        yield from self.value()
        yield from self._reply.check_arguments_ended()
        if (yield from self._ends_again()):
            raise MalformedError

    def value(self, depth: int = 0) -> Parsing[None]:
        scanner = self._scanner
        first = yield from scanner.peek()
        kind = argument_type(self._tool.parameters, self._key, {}) if depth == 1 else ValueType()
        if first in ("{", "["):
            self._brackets.append("}" if first == "{" else "]")
            yield from super().value(depth)
            self._brackets.pop()
        elif first == '"':
            yield from self.string()
        elif first != self._syntax.quote[0]:
            word = yield from scanner.run(WORD)
            if not SCALAR.fullmatch(scalar := _PYTHON_WORDS.get(word, word)):
                raise MalformedError
            self._emit(as_json(word) if kind.is_string and scalar != "null" else scalar)
        elif kind.types and "string" not in kind.types:
            pieces: list[str] = []
            yield from self._read_quoted(pieces.append)
            self._emit(kind.json_of("".join(pieces)))
        else:
            self._emit('"')
            yield from self._read_quoted(lambda text: self._emit(escaped(text)))
            self._emit('"')

    def key(self) -> Parsing[None]:
        self._key = yield from self._read_key()
        if len(self._brackets) == 1:
            if self._key in self._keys:
                raise MalformedError  # a client would keep one of the two, which may be half of a file
            self._keys.add(self._key)
        self._emit(as_json(self._key))

    def _read_key(self) -> Parsing[str]:
        """Read up to the colon before a value. A bare key may hold other colons, as a URL does."""
        scanner, quote = self._scanner, self._syntax.quote
        if (yield from scanner.sees('"')):
            return (yield from read_string(scanner))
        pieces: list[str] = []
        if (yield from scanner.peek()) == quote[0]:
            yield from scanner.expect(quote)
            yield from scanner.until((quote,), pieces.append)
            yield from scanner.expect(quote)
            return "".join(pieces)
        pieces.append((yield from scanner.run(_KEY)))
        while not (yield from self._value_follows(":")):
            pieces += [(yield from scanner.expect(":")), (yield from scanner.run(_KEY_AFTER_COLON))]
        return "".join(pieces).rstrip()

    def _value_follows(self, sign: str) -> Parsing[bool]:
        """Return whether the sign comes next and then a value, as far as the reply goes."""
        scanner, quote = self._scanner, self._syntax.quote
        with scanner.looking_ahead():
            if not (yield from scanner.accept_after_space(sign)):
                return False
            yield from scanner.space()
            if (yield from scanner.sees_any((quote, '"', "{", "["))) or scanner.ends_within(quote):
                return True
            word = yield from scanner.run(WORD)
            following = yield from scanner.peek()
        return not following or (following != ":" and bool(SCALAR.fullmatch(_PYTHON_WORDS.get(word, word))))

    def _read_quoted(self, emit: Emit) -> Parsing[None]:
        scanner, quote = self._scanner, self._syntax.quote
        yield from scanner.expect(quote)
        is_inner = False
        last_letter = ""

        def add(text: str) -> None:
            nonlocal last_letter
            last_letter = text[-1:] or last_letter
            emit(text)

        while (yield from scanner.until((quote,), add)):
            scanner.take(len(quote))
            if not is_inner and (yield from self._syntax_goes_on()):
                return
            is_inner = not is_inner and last_letter in BEFORE_STRING
            add(quote)
        raise MalformedError

    def _syntax_goes_on(self) -> Parsing[bool]:
        """Return whether only closing brackets stand before another value or the call's end."""
        scanner, syntax = self._scanner, self._syntax
        with scanner.looking_ahead():
            for bracket in reversed(self._brackets):
                if not (yield from scanner.accept_after_space(bracket)):
                    is_next = self._value_follows(",") if bracket == "]" else self._member_follows()
                    return (yield from is_next) or scanner.exhausted
            yield from scanner.space()
            if (yield from scanner.sees_any((syntax.closer, syntax.opener))):
                return not (yield from self._ends_again())
            return scanner.ends_within(syntax.closer)

    def _member_follows(self) -> Parsing[bool]:
        scanner = self._scanner
        try:
            if not (yield from scanner.accept_after_space(",")):
                return False
            yield from scanner.space()
            yield from self._read_key()
        except MalformedError:
            return False
        return (yield from self._value_follows(":"))

    def _ends_again(self) -> Parsing[bool]:
        """Return whether a quote and a closing tag follow that no later call accounts for.

        They show that the call only seemed to end, at tags within a string.
        """
        scanner, syntax = self._scanner, self._syntax
        with scanner.looking_ahead():
            for tag in (syntax.quote, syntax.closer):
                if (yield from scanner.until((tag, syntax.opener), len)) != tag:
                    return False
        return True
