"""Follows JSON as it is written, and passes on only what valid JSON can begin with."""

import json
import re

from mlxserve.text.calls.scanner import Emit, MalformedError, Parsing, Scanner

_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
WORD = re.compile(r"[\w.+-]*")
SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = frozenset('"\\/bfnrt')
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_HIGH_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)
_REPLACEMENT = "\\ufffd"
# It matches a string that was cut off too. To fail there would start a new search at each escaped quote.
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+("?)')
_MAX_DEPTH = 100


def escaped(text: str) -> str:
    """Return the text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def sendable(value: object) -> str:
    """Return JSON text, or raise ValueError for what a client could not read: NaN, or a lone surrogate."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def invalid_ending(start: str) -> str:
    """Return text after which the `start` of an object can no longer be completed to JSON.

    Some clients complete cut-off arguments and run the call. LangChain gives up at a bracket of the wrong
    kind, and the parser of Pydantic and the official SDKs at a comma that no value follows.
    """
    outside, quote, _ = _STRING.sub(lambda string: "" if string[1] else '"', start).partition('"')
    brackets = []
    for letter in outside:
        if letter in "[{":
            brackets.append(letter)
        elif letter in "]}":
            brackets.pop()
    return quote + (",}" if brackets[-1] == "[" else ",]")


class JsonText:
    """Reads one JSON value from a scanner, and emits its text as it comes."""

    def __init__(self, scanner: Scanner, emit: Emit) -> None:
        self._scanner = scanner
        self._emit = emit

    def value(self, depth: int = 0) -> Parsing[None]:
        first = yield from self._scanner.peek()
        if first in ("{", "["):
            yield from self._container(first, depth)
        elif first == '"':
            yield from self.string()
        else:
            word = yield from self._scanner.run(WORD)
            if not SCALAR.fullmatch(word):
                raise MalformedError
            self._emit(word)

    def key(self) -> Parsing[None]:
        return self.string()

    def string(self) -> Parsing[None]:
        scanner = self._scanner
        self._emit((yield from scanner.expect('"')))
        while True:
            yield from scanner.run(_PLAIN, self._emit)
            if not (letter := (yield from scanner.peek())):
                raise MalformedError
            if letter == "\\":
                self._emit((yield from self._escape()))
                continue
            scanner.take(1)
            # Models often put a real newline or tab in a string, and there is one way to read that.
            self._emit(letter if letter == '"' else escaped(letter))
            if letter == '"':
                return

    def _escape(self) -> Parsing[str]:
        """Read an escape. Half of a surrogate pair becomes U+FFFD, since most clients' parsers refuse it."""
        scanner = self._scanner
        if not (yield from scanner.sees("\\u")):
            return scanner.take(1) + (yield from self._one_of(_ESCAPES))
        first = yield from self._unicode_escape()
        if (code := int(first[2:], 16)) not in _HIGH_SURROGATES:
            return _REPLACEMENT if code in _LOW_SURROGATES else first
        if (yield from scanner.sees("\\u")):
            second = yield from self._unicode_escape()
            if int(second[2:], 16) in _LOW_SURROGATES:
                return first + second
            scanner.put_back(second)
        return _REPLACEMENT

    def _unicode_escape(self) -> Parsing[str]:
        text = self._scanner.take(2)
        for _ in range(4):
            text += yield from self._one_of(_HEX_DIGITS)
        return text

    def _one_of(self, letters: frozenset[str]) -> Parsing[str]:
        if (yield from self._scanner.peek()) not in letters:
            raise MalformedError
        return self._scanner.take(1)

    def _container(self, opening: str, depth: int) -> Parsing[None]:
        if depth > _MAX_DEPTH:
            raise MalformedError
        closing = "}" if opening == "{" else "]"
        yield from self._punctuation(opening)
        more = not (yield from self._scanner.sees(closing))
        while more:
            if opening == "{":
                yield from self.key()
                yield from self._punctuation(":")
            yield from self.value(depth + 1)
            self._emit((yield from self._scanner.space()))
            if more := (yield from self._scanner.sees(",")):
                yield from self._punctuation(",")
        self._emit((yield from self._scanner.expect(closing)))

    def _punctuation(self, sign: str) -> Parsing[None]:
        self._emit((yield from self._scanner.space()))
        self._emit((yield from self._scanner.expect(sign)))
        self._emit((yield from self._scanner.space()))


def read_string(scanner: Scanner) -> Parsing[str]:
    pieces: list[str] = []
    yield from JsonText(scanner, pieces.append).string()
    return str(json.loads("".join(pieces)))
