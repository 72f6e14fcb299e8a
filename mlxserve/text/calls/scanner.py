"""Text that is still arriving, for parsers that are written as if it were all there.

A parser is a generator that yields when it needs more text. No answer here depends on where the text
was split, so neither does a parser's result.
"""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from mlxserve.text.stops import partial_match_start

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """The text does not go on as a call must."""


class Scanner:
    def __init__(self) -> None:
        self._unread = ""
        self._taken: list[str] = []
        self._fed_chars = 0
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        self._unread += text
        self._fed_chars += len(text)
        self._ended = last

    @property
    def position_chars(self) -> int:
        return self._fed_chars - len(self._unread)

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._unread

    def mark(self) -> str:
        """Returns the text that was taken since the last mark."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def put_back(self, text: str) -> None:
        """Undoes the latest takes, which must add up to `text`."""
        self._unread = text + self._unread
        chars = len(text)
        while chars > 0:
            chars -= len(self._taken.pop())

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Whatever is taken within this is unread again afterwards."""
        takes = len(self._taken)
        try:
            yield
        finally:
            self._unread = "".join(self._taken[takes:]) + self._unread
            del self._taken[takes:]

    def take(self, chars: int) -> str:
        text, self._unread = self._unread[:chars], self._unread[chars:]
        if text:
            self._taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while not self._unread and not self._ended:
            yield
        return self._unread[:1]

    def sees(self, literal: str) -> Reading[bool]:
        while len(self._unread) < len(literal) and literal.startswith(self._unread) and not self._ended:
            yield
        return self._unread.startswith(literal)

    def sees_any(self, literals: Sequence[str]) -> Reading[bool]:
        """Whether one of them comes next, after any whitespace."""
        with self.looking_ahead():
            yield from self.space()
            for literal in literals:
                if (yield from self.sees(literal)):
                    return True
        return False

    def ends_within(self, literal: str) -> bool:
        return self._ended and literal.startswith(self._unread)

    def accept(self, literal: str) -> Reading[bool]:
        if seen := (yield from self.sees(literal)):
            self.take(len(literal))
        return seen

    def expect(self, literal: str) -> Reading[str]:
        if not (yield from self.accept(literal)):
            if self.ends_within(literal):
                self.take(len(literal))
            raise MalformedError
        return literal

    def run(self, letters: re.Pattern[str], emit: Emit | None = None) -> Reading[str]:
        """Takes all that a pattern of the form `[...]*` matches."""
        pieces = []
        while (yield from self.peek()) and (match := letters.match(self._unread)) and match[0]:
            pieces.append(self.take(match.end()))
            if emit:
                emit(pieces[-1])
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def accept_after_space(self, literal: str) -> Reading[bool]:
        """Without the literal, the space stays unread too."""
        space = yield from self.space()
        if not (seen := (yield from self.accept(literal))):
            self.put_back(space)
        return seen

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str | None]:
        """Emits the text before the first marker. Returns that marker, unread, or None at the end."""
        while True:
            text = self._unread
            found = min(((at, m) for m in markers if (at := text.find(m)) >= 0), default=None)
            doubts = () if self._ended else (partial_match_start(text, marker) for marker in markers)
            certain_chars = min(doubts, default=len(text))
            if found and found[0] <= certain_chars:
                emit(self.take(found[0]))
                return found[1]
            emit(self.take(certain_chars))
            if self._ended:
                return None
            yield
