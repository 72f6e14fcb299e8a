"""The latest responses, kept in memory so that a request can continue one."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from mlxserve.core.units import MIB
from mlxserve.server.responses.cached_pages import CachedTokens

MAX_STORED_BYTES = 64 * MIB
MAX_STORED_RESPONSES = 1024


@dataclass(frozen=True)
class Stored:
    """As JSON, whose size is known exactly."""

    response: bytes
    input_items: bytes
    """Those of all earlier responses too, so that losing one of them does not break the chain."""
    cached: CachedTokens

    @property
    def size_bytes(self) -> int:
        tokens = self.cached.tokens
        return len(self.response) + len(self.input_items) + len(tokens) * tokens.itemsize


class ResponseStore:
    """Drops the least recently used. Requests are prepared in threads, hence the lock."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def put(self, response_id: str, entry: Stored) -> bool:
        """False for an entry that is larger than the whole store."""
        if entry.size_bytes > MAX_STORED_BYTES:
            return False
        with self._lock:
            self._entries[response_id] = entry
            self._size_bytes += entry.size_bytes
            while self._size_bytes > MAX_STORED_BYTES or len(self._entries) > MAX_STORED_RESPONSES:
                self._size_bytes -= self._entries.popitem(last=False)[1].size_bytes
        return True

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if entry := self._entries.get(response_id):
                self._entries.move_to_end(response_id)
            return entry

    def pop(self, response_id: str) -> tuple[CachedTokens, int] | None:
        """Removes a response. Returns its tokens, and how many of the first must stay cached for others.

        It compares the tokens of all responses, so it belongs in a thread.
        """
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                return None
            self._size_bytes -= entry.size_bytes
            others = [other.cached for other in self._entries.values()]
        return entry.cached, entry.cached.kept_for(others)
