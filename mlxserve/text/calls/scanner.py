"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that yields when it needs more text. No answer here depends on where the text was
split, so neither does a parser's result.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from mlxserve.text.stops import partial_match_start

_T = TypeVar("_T")
Parsing = Generator[None, None, _T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """The text does not go on as a call must."""


@functools.cache
def _first_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers))))


class Scanner:
    """A position in the text that has arrived. To copy the rest at each step would take quadratic time."""

    def __init__(self) -> None:
        self._buffer = ""
        self._at = 0
        self._taken: list[str] = []
        self._fed_chars = 0
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        self._buffer, self._at = self._buffer[self._at :] + text, 0
        self._fed_chars += len(text)
        self._ended = last

    @property
    def _unread_chars(self) -> int:
        return len(self._buffer) - self._at

    @property
    def position_chars(self) -> int:
        return self._fed_chars - self._unread_chars

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._unread_chars

    def mark(self) -> str:
        """Return the text that was taken since the last mark."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def put_back(self, text: str) -> None:
        """Undo the latest takes, which must add up to `text`."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._buffer, self._at = text + self._buffer[self._at :], 0
        chars = len(text)
        while chars > 0:
            chars -= len(self._taken.pop())

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Put back afterwards whatever is taken within this block."""
        takes = len(self._taken)
        try:
            yield
        finally:
            self.put_back("".join(self._taken[takes:]))

    def take(self, chars: int) -> str:
        if text := self._buffer[self._at : self._at + chars]:
            self._taken.append(text)
            self._at += len(text)
        return text

    def peek(self) -> Parsing[str]:
        """Return the next character, or "" at the end."""
        while not self._unread_chars and not self._ended:
            yield
        return self._buffer[self._at : self._at + 1]

    def sees(self, literal: str) -> Parsing[bool]:
        while not self._ended and self._unread_chars < len(literal) and self._is_start_of(literal):
            yield
        return self._buffer.startswith(literal, self._at)

    def _is_start_of(self, literal: str) -> bool:
        return self._unread_chars <= len(literal) and literal.startswith(self._buffer[self._at :])

    def sees_any(self, literals: Sequence[str]) -> Parsing[bool]:
        """Return whether one of them comes next, after any whitespace."""
        with self.looking_ahead():
            yield from self.space()
            for literal in literals:
                if (yield from self.sees(literal)):
                    return True
        return False

    def ends_within(self, literal: str) -> bool:
        return self._ended and self._is_start_of(literal)

    def accept(self, literal: str) -> Parsing[bool]:
        if seen := (yield from self.sees(literal)):
            self.take(len(literal))
        return seen

    def expect(self, literal: str) -> Parsing[str]:
        if not (yield from self.accept(literal)):
            if self.ends_within(literal):
                self.take(len(literal))
            raise MalformedError
        return literal

    def run(self, letters: re.Pattern[str], emit: Emit | None = None) -> Parsing[str]:
        """Take all that a pattern of the form `[...]*` matches."""
        pieces = []
        while (yield from self.peek()) and (match := letters.match(self._buffer, self._at)) and match[0]:
            pieces.append(self.take(len(match[0])))
            if emit:
                emit(pieces[-1])
        return "".join(pieces)

    def space(self) -> Parsing[str]:
        return self.run(_SPACE)

    def accept_after_space(self, literal: str) -> Parsing[bool]:
        """Take white space and then the literal. Without the literal, the space stays unread too."""
        space = yield from self.space()
        if not (seen := (yield from self.accept(literal))):
            self.put_back(space)
        return seen

    def until(self, markers: Sequence[str], emit: Emit) -> Parsing[str | None]:
        """Emit the text before the first marker. Return that marker, unread, or None at the end."""
        pattern, longest = _first_of(tuple(markers)), max(map(len, markers), default=0)
        while True:
            found = pattern.search(self._buffer, self._at) if markers else None
            certain = len(self._buffer)
            if markers and not self._ended:
                tail = self._buffer[max(self._at, certain - longest) :]
                certain += min(partial_match_start(tail, marker) for marker in markers) - len(tail)
            if found and found.start() <= certain:
                emit(self.take(found.start() - self._at))
                return found[0]
            emit(self.take(certain - self._at))
            if self._ended:
                return None
            yield
