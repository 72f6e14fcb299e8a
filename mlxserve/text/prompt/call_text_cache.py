"""How the model spelled its recent calls.

Clients and templates both write arguments out anew, each with their own spacing. A prompt that differs
from what the model wrote would lose the prefix cache from there on.
"""

import json
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_LIMIT_CHARS = 16 << 20
_OVERHEAD_CHARS = 500
_Key = str | tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Spelling:
    json_text: str
    """The arguments."""
    values: Mapping[str, str] | None = None
    """The text of each argument, in a format that is not JSON."""


@dataclass(frozen=True, slots=True)
class _Answer:
    content: str
    text: str


class CallTextCache:
    """Forgets the least recently used first. Safe to use from several threads."""

    def __init__(self, limit_chars: int = _LIMIT_CHARS) -> None:
        # By one call's id, or by the ids of all that an answer made.
        self._entries: OrderedDict[_Key, tuple[Spelling | _Answer, int]] = OrderedDict()
        self._free_chars = limit_chars
        self._lock = threading.Lock()

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._entries

    def remember(self, call_id: str, json_text: str, values: Mapping[str, str] | None = None) -> None:
        self._put(call_id, Spelling(json_text, values), len(json_text) * (2 if values else 1))

    def remember_answer(self, call_ids: Sequence[str], content: str, text: str) -> None:
        """`text` is all that the model wrote, and `content` what the client got of it beside the calls."""
        self._put(tuple(call_ids), _Answer(content, text), len(content) + len(text))

    def recall(self, call_id: str, arguments: Mapping[str, Any]) -> Spelling | None:
        """None also if the client has changed the arguments."""
        if not isinstance(spelling := self._get(call_id), Spelling):
            return None
        try:
            return spelling if _normal(spelling.json_text) == _normal(json.dumps(arguments)) else None
        except ValueError:  # an integer too long for Python
            return None

    def recall_answer(self, calls: Sequence[Mapping[str, Any]], content: str) -> str | None:
        """None also if the client has changed any of it."""
        answer = self._get(tuple(call["id"] for call in calls))
        if not isinstance(answer, _Answer) or answer.content.strip() != content.strip():
            return None
        functions = [(call["id"], call["function"]) for call in calls]
        same = all(
            f["name"] in answer.text and self.recall(call_id, f["arguments"]) for call_id, f in functions
        )
        return answer.text if same else None

    def _put(self, key: _Key, entry: Spelling | _Answer, size_chars: int) -> None:
        size_chars += _OVERHEAD_CHARS
        with self._lock:
            self._entries[key] = (entry, size_chars)
            self._free_chars -= size_chars
            while self._free_chars < 0:
                _, (_, freed_chars) = self._entries.popitem(last=False)
                self._free_chars += freed_chars

    def _get(self, key: _Key) -> Spelling | _Answer | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]


def _normal(json_text: str) -> str:
    """Comparing the values themselves would take true for 1. JavaScript sends 1.0 back as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json_text, parse_float=number), sort_keys=True)
