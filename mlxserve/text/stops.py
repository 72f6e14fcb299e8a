"""Finds stop strings in a reply, however its text is split into tokens."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass


def partial_match_start(text: str, marker: str) -> int:
    """Return where the longest end of `text` begins that could become `marker`, or else its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class StopStrings:
    """Passes text on, holding back what may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, armed: bool = True) -> str:
        """Return the text that is safe to send. A stop string completed while not `armed` is plain text."""
        if not self._stops:
            return text
        text = self._held + text
        if armed and (match := self._first_match(text)):
            end, start = match
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe = min(partial_match_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """Return (end, start) of the match that ends first. Only that choice is the same for every split."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)


@dataclass(frozen=True, slots=True)
class LineLimits:
    """Ends a fill between two lines, as llama.cpp's editors ask."""

    least_indent: int = 0
    """A further line that is indented by fewer characters has left the block."""
    most_seconds: float = math.inf
    """No further line is begun this long after the first token."""


class LineStops(StopStrings):
    """Also stops by `LineLimits`. A line's indentation is held back until its first character comes."""

    def __init__(self, stops: Sequence[str], keep_match: bool, limits: LineLimits) -> None:
        super().__init__(stops, keep_match)
        self._limits = limits
        self._deadline: float | None = None
        self._indent: str | None = None
        """What the present line has so far, while that is blank. The first line continues the prefix."""

    def push(self, text: str, armed: bool = True) -> str:
        self._deadline = self._deadline or time.monotonic() + self._limits.most_seconds
        kept = ""
        for character in super().push(text, armed):
            if self._indent is not None and character in " \t":
                self._indent += character
                continue
            has_left = self._indent is not None and len(self._indent) < self._limits.least_indent
            if (has_left and character not in "\r\n") or (
                character == "\n" and time.monotonic() > self._deadline
            ):
                self.matched = "\n"
                return kept
            kept += (self._indent or "") + character
            self._indent = "" if character == "\n" else None
        return kept

    def flush(self) -> str:
        indent, self._indent = self._indent or "", None
        return indent + super().flush()
