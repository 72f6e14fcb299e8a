"""Tracks which tiles the vision tower has encoded, and which one it is working on."""

from collections import OrderedDict
from collections.abc import Collection

from mlxserve.core.request import Tile
from mlxserve.core.scheduler.config import TowerLimits
from mlxserve.core.sequence import Sequence
from mlxserve.core.step import Encoding, EncodingKey, encoding_key


class EncoderCache:
    """Mirrors the runner's encodings, and tells it step by step what to add and to evict.

    Only one tile is unfinished at a time, which bounds the scratch. A sequence that needs the tower meanwhile
    spends its turn on that tile, so it never depends on another's turn.
    """

    def __init__(self, limits: TowerLimits, running: Collection[Sequence]) -> None:
        self._limits, self._running = limits, running
        self._tokens: OrderedDict[EncodingKey, int] = OrderedDict()
        """The size of each, the least recently used first. The unfinished one is among them."""
        self._unfinished: Encoding | None = None
        """It names the blocks that are left."""
        self._used: set[EncodingKey] = set()
        self._evicted: list[EncodingKey] = []
        self._encodings: list[Encoding] = []

    def use(self, sequence: Sequence, tile: Tile) -> bool:
        """Returns whether a tile is encoded. If so, it stays for the step that is being built."""
        key = encoding_key(sequence.request, tile)
        if key not in self._tokens or (self._unfinished and self._unfinished.key == key):
            return False
        self._tokens.move_to_end(key)
        self._used.add(key)
        return True

    def next_block(self, sequence: Sequence, tile: Tile) -> float | None:
        """Adds one block of the tower to the step, on the way to this tile, and returns the block's work.

        Returns None if there is no room until other sequences have prefilled their tiles.
        """
        if self._unfinished and not self._is_awaited(self._unfinished.key):
            self._evict(self._unfinished.key)
            self._unfinished = None
        if self._unfinished is None:
            if not self._make_room(tile.tokens):
                return None
            self._tokens[key := encoding_key(sequence.request, tile)] = tile.tokens
            self._unfinished = Encoding(key, tile, range(self._limits.blocks(tile.tokens)))
        key, tile, blocks = self._unfinished.key, self._unfinished.tile, self._unfinished.blocks
        self._encodings.append(Encoding(key, tile, blocks[:1]))
        self._unfinished = Encoding(key, tile, blocks[1:]) if blocks[1:] else None
        self._used.add(key)
        return self._limits.block_work(tile.tokens)

    def end_step(self) -> tuple[tuple[EncodingKey, ...], tuple[Encoding, ...]]:
        """Returns what the runner is to evict and to encode in the step that has been built."""
        changes = tuple(self._evicted), tuple(self._encodings)
        self._evicted, self._encodings, self._used = [], [], set()
        return changes

    def _is_awaited(self, key: EncodingKey) -> bool:
        return any(
            encoding_key(each.request, tile) == key
            for each in self._running
            for tile in each.tiles_within(each.computed, len(each.tokens))
        )

    def _make_room(self, tokens: int) -> bool:
        """A tile that a sequence has reached stays, so every encoding ends in a prefill."""
        needed = {encoding_key(each.request, tile) for each in self._running if (tile := each.next_tile)}
        spare = [key for key in self._tokens if key not in needed and key not in self._used]
        lacking = sum(self._tokens.values()) + tokens - self._limits.cache_tokens
        if lacking > sum(map(self._tokens.__getitem__, spare)):
            return False
        for key in spare:
            lacking -= self._evict(key) if lacking > 0 else 0
        return True

    def _evict(self, key: EncodingKey) -> int:
        self._evicted.append(key)
        return self._tokens.pop(key)
