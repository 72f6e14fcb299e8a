"""Keeps the latest responses in memory, so that a request can continue one."""

import bisect
import threading
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mlxserve.core.kv_cache.page_pool import page_key, root_key
from mlxserve.core.request import Tile
from mlxserve.core.units import MIB
from mlxserve.server.memory import RequestMemory

_TOKEN_BYTES = array("I").itemsize
_CHUNK_BYTES = 512 * _TOKEN_BYTES

MAX_STORED_BYTES = 64 * MIB
MAX_STORED_RESPONSES = 1024
# So much stays when memory is short, since dropping it would make room for no request.
_KEPT_BYTES = 2 * MIB
# What Python takes for a response's own objects, for a piece with its two table entries, and for a pointer.
_ENTRY_BYTES, _PIECE_BYTES, _POINTER_BYTES = 1024, 256, 8


@dataclass(frozen=True, slots=True)
class CachedTokens:
    """A response's prompt and reply, as the prefix cache knows them."""

    model: str
    cache_salt: str
    page_tokens: int
    chunks: tuple[bytes, ...]
    """The packed tokens, cut at fixed places so that responses can share the chunks of a common prefix."""
    tiles: tuple[tuple[int, bytes], ...] = ()
    """The start and the digest of each."""

    @classmethod
    def of(
        cls, model: str, cache_salt: str, page_tokens: int, tokens: Iterable[int], tiles: Iterable[Tile] = ()
    ) -> "CachedTokens":
        data = array("I", tokens).tobytes()
        starts = range(0, len(data), _CHUNK_BYTES)
        chunks = tuple(data[start : start + _CHUNK_BYTES] for start in starts)
        return cls(model, cache_salt, page_tokens, chunks, tuple((each.start, each.digest) for each in tiles))

    @property
    def tokens(self) -> "array[int]":
        return array("I", b"".join(self.chunks))

    def __len__(self) -> int:
        return sum(map(len, self.chunks)) // _TOKEN_BYTES

    def shared_with(self, other: "CachedTokens") -> int:
        """Return the length of the prefix whose pages the two have in common."""
        if (self.model, self.cache_salt) != (other.model, other.cache_salt):
            return 0
        shared_bytes = 0
        for own, others in zip(self.chunks, other.chunks, strict=False):
            if own != others:
                shared_bytes += _common_bytes(own, others)
                break
            shared_bytes += len(own)
        return min([shared_bytes // _TOKEN_BYTES, *(start for start, _ in {*self.tiles} ^ {*other.tiles})])

    def kept_for(self, others: Iterable["CachedTokens"]) -> int:
        """Return how many of the first tokens must stay cached, because other responses share them.

        So the pages of a conversation go with the last of its responses, in whatever order they are deleted.
        """
        return max(map(self.shared_with, others), default=0)

    def keys_after(self, kept_tokens: int) -> frozenset[bytes]:
        """Return the key of every page, and of every snapshot there may be, that holds a later token."""
        keys, previous = set[bytes](), root_key(self.cache_salt)
        tokens = self.tokens
        for start in range(0, len(tokens) + 1, self.page_tokens):
            page = tokens[start : start + self.page_tokens]
            # A snapshot is named by the tokens of its unfinished page, which may be none.
            lengths = range(max(kept_tokens + 1 - start, 0), len(page) + 1)
            tiles = [each for each in self.tiles if start <= each[0] < start + len(page)]
            keys.update(
                page_key(previous, page[:length], (each for each in tiles if each[0] < start + length))
                for length in lengths
            )
            previous = page_key(previous, page, tiles)
        return frozenset(keys)


def _common_bytes(one: bytes, other: bytes) -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda end: one[:end] != other[:end])


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A response with its conversation, in pieces that it shares with every other that has the same."""

    response: bytes
    input_items: tuple[bytes, ...]
    """Each as JSON. Those of earlier responses are here too, so losing one of them breaks no chain."""
    output_items: Mapping[str, bytes]
    """By their ids."""
    cached: CachedTokens

    @property
    def items(self) -> tuple[bytes, ...]:
        return (*self.input_items, *self.output_items.values())

    @property
    def pieces(self) -> tuple[bytes, ...]:
        return (*self.items, *self.cached.chunks)

    @property
    def own_bytes(self) -> int:
        """The size of what it does not share."""
        outputs_bytes = _PIECE_BYTES * (len(self.output_items) + len(self.cached.tiles))
        return _ENTRY_BYTES + len(self.response) + outputs_bytes + _POINTER_BYTES * len(self.pieces)


def _size_bytes(pieces: Iterable[bytes]) -> int:
    return sum(len(piece) + _PIECE_BYTES for piece in pieces)


class _KeyResponses:
    """One key's responses, least recently used first, with one copy of each piece."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self.size_bytes = 0
        self._pieces: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def add(self, response_id: str, entry: StoredResponse) -> None:
        def shared(piece: bytes) -> bytes:
            return self._pieces.setdefault(piece, piece)

        distinct = set(entry.pieces)
        self.size_bytes += entry.own_bytes + _size_bytes(distinct.difference(self._pieces))
        self.entries[response_id] = entry = StoredResponse(
            entry.response,
            tuple(map(shared, entry.input_items)),
            {item_id: shared(item) for item_id, item in entry.output_items.items()},
            replace(entry.cached, chunks=tuple(map(shared, entry.cached.chunks))),
        )
        self._uses.update(set(entry.pieces))

    def remove(self, response_id: str) -> StoredResponse:
        entry = self.entries.pop(response_id)
        distinct = set(entry.pieces)
        self._uses.subtract(distinct)
        unused = [piece for piece in distinct if not self._uses[piece]]
        for piece in unused:
            del self._uses[piece], self._pieces[piece]
        self.size_bytes -= entry.own_bytes + _size_bytes(unused)
        return entry


class ResponseStore:
    """Keeps each key's responses apart. When full, it drops the least recently used of the key with most.

    Requests are prepared in threads, hence the lock.
    """

    def __init__(self, memory: RequestMemory) -> None:
        self._scopes: dict[str, _KeyResponses] = {}
        self._reservation = memory.reserve()
        self._lock = threading.Lock()
        memory.when_short(self._halve)

    @property
    def size_bytes(self) -> int:
        return sum(scope.size_bytes for scope in self._scopes.values())

    def put(self, cache_scope: str, response_id: str, entry: StoredResponse) -> bool:
        """Return whether the response is kept. One that exceeds its key's share or the memory is not."""
        alone_bytes = entry.own_bytes + _size_bytes(set(entry.pieces))
        with self._lock:
            others = [scope for name, scope in self._scopes.items() if name != cache_scope]
            if alone_bytes + sum(min(other.size_bytes, alone_bytes) for other in others) > MAX_STORED_BYTES:
                return False
            own = self._scopes.setdefault(cache_scope, _KeyResponses())
            own.add(response_id, entry)
            while sum(len(scope.entries) for scope in self._scopes.values()) > MAX_STORED_RESPONSES:
                self._drop_oldest(max(self._scopes.values(), key=lambda scope: len(scope.entries)))
            self._shrink_to(MAX_STORED_BYTES)
            return response_id in own.entries

    def get(self, cache_scope: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            if (scope := self._scopes.get(cache_scope)) is None or response_id not in scope.entries:
                return None
            scope.entries.move_to_end(response_id)
            return scope.entries[response_id]

    def pop(self, cache_scope: str, response_id: str) -> tuple[CachedTokens, list[CachedTokens]] | None:
        """Remove a response. Return its tokens, and those of its key's other responses."""
        with self._lock:
            if (scope := self._scopes.get(cache_scope)) is None or response_id not in scope.entries:
                return None
            entry = scope.remove(response_id)
            self._shrink_to(MAX_STORED_BYTES)
            return entry.cached, [other.cached for other in scope.entries.values()]

    def _halve(self) -> None:
        with self._lock:
            self._shrink_to(max(self.size_bytes // 2, _KEPT_BYTES))

    def _shrink_to(self, most_bytes: int) -> None:
        """Drop responses until the rest are within this size and reserved."""
        while self.size_bytes > most_bytes or not self._reservation.try_hold("stored", self.size_bytes):
            self._drop_oldest(max(self._scopes.values(), key=lambda scope: scope.size_bytes))

    @staticmethod
    def _drop_oldest(scope: _KeyResponses) -> None:
        scope.remove(next(iter(scope.entries)))
