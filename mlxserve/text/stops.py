"""Finds stop strings in a reply, however its text is split into tokens."""

from collections.abc import Sequence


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
