"""Remembers how the model spelled its recent tool calls.

Clients and templates both write arguments out anew, each with their own spacing. A prompt that differs
from what the model wrote would lose the prefix cache from there on.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlxserve.text.prompt.pieces import ByteCache


@dataclass(frozen=True, slots=True)
class Spelling:
    """The arguments of one call, exactly as the model wrote them."""

    json_text: str
    values: Mapping[str, str] | None = None
    """The text of each argument, in a format that is not JSON."""


class CallTextCache:
    """One API key's view of a cache that all keys share. It finds only what that key's replies put there."""

    def __init__(self, cache: ByteCache, cache_scope: str = "") -> None:
        self._cache = cache
        self._cache_scope = cache_scope

    def __contains__(self, call_id: str) -> bool:
        return self._cache.get(self._digest(call_id)) is not None

    def remember(self, call_id: str, json_text: str, values: Mapping[str, str] | None = None) -> None:
        self._put(call_id, [json_text, None if values is None else dict(values)])

    def remember_answer(self, call_ids: Sequence[str], content: str, text: str) -> None:
        """Keep all the `text` that the model wrote, of which the client got the calls and `content`."""
        self._put(list(call_ids), [content, text])

    def recall(self, call_id: str, arguments: Mapping[str, Any]) -> Spelling | None:
        """Return a call's spelling, unless it is forgotten or the client has changed the arguments."""
        if not (entry := self._get(call_id)):
            return None
        spelling = Spelling(*entry)
        try:
            return spelling if _normal(spelling.json_text) == _normal(json.dumps(arguments)) else None
        except ValueError:  # an integer too long for Python
            return None

    def recall_answer(self, calls: Sequence[Mapping[str, Any]], content: str) -> str | None:
        """Return an answer's whole text, unless it is forgotten or the client has changed any of it."""
        if not (entry := self._get([call["id"] for call in calls])):
            return None
        sent_content, text = entry
        is_same = sent_content.strip() == content.strip() and all(
            call["function"]["name"] in text and self.recall(call["id"], call["function"]["arguments"])
            for call in calls
        )
        return text if is_same else None

    def _digest(self, key: str | list[str]) -> bytes:
        """Return the address of one call's id, or of the ids of all that an answer made."""
        return hashlib.sha256(json.dumps([self._cache_scope, key]).encode()).digest()

    def _put(self, key: str | list[str], entry: list[Any]) -> None:
        data = json.dumps(entry, ensure_ascii=False).encode(errors="surrogatepass")
        self._cache.put(self._digest(key), data)

    def _get(self, key: str | list[str]) -> list[Any]:
        return json.loads(data) if (data := self._cache.get(self._digest(key))) else []


def _normal(json_text: str) -> str:
    """Return JSON in a form to compare: true is not 1, but 1.0 is, since JavaScript sends it so."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json_text, parse_float=number), sort_keys=True)
