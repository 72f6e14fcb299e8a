"""How the model spelled its recent calls.

Clients and templates both write arguments out anew, each with their own spacing. A prompt that differs
from what the model wrote would lose the prefix cache from there on.
"""

import json
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LIMIT_CHARS = 16 << 20
_OVERHEAD_CHARS = 500


@dataclass(frozen=True, slots=True)
class Spelling:
    json_text: str
    values: Mapping[str, str] | None
    """The text of each value, in a format that is not JSON."""

    @property
    def size_chars(self) -> int:
        return _OVERHEAD_CHARS + len(self.json_text) * (1 if self.values is None else 2)


class WrittenCalls:
    """Forgets the least recently used first. Safe to use from several threads."""

    def __init__(self, limit_chars: int = _LIMIT_CHARS) -> None:
        self._spellings: OrderedDict[str, Spelling] = OrderedDict()
        self._free_chars = limit_chars
        self._lock = threading.Lock()

    def remember(self, call_id: str, json_text: str, values: Mapping[str, str] | None = None) -> None:
        spelling = Spelling(json_text, values)
        with self._lock:
            self._spellings[call_id] = spelling
            self._free_chars -= spelling.size_chars
            while self._free_chars < 0:
                self._free_chars += self._spellings.popitem(last=False)[1].size_chars

    def recall(self, call_id: str, arguments: Mapping[str, Any]) -> Spelling | None:
        """None also if the client has changed the arguments."""
        with self._lock:
            if (spelling := self._spellings.get(call_id)) is None:
                return None
            self._spellings.move_to_end(call_id)
        try:
            return spelling if _normal(spelling.json_text) == _normal(json.dumps(arguments)) else None
        except ValueError:  # an integer too long for Python
            return None


def _normal(json_text: str) -> str:
    """Comparing the values themselves would take true for 1. JavaScript sends 1.0 back as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json_text, parse_float=number), sort_keys=True)
