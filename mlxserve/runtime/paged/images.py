"""Runs the vision tower for the paged runner, and places its encodings in a step."""

import bisect
import itertools
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.vision.config import CHANNELS
from mlxserve.core.request import Request, Tile, tiles_within
from mlxserve.core.scheduler.config import tower_blocks
from mlxserve.core.step import Chunk, EncodingKey, Step, encoding_key
from mlxserve.models.decoder import ImageRows
from mlxserve.models.tower import Tower
from mlxserve.ops.base import Tensor


class ImageEncoder:
    """Holds the encodings that the scheduler has asked for, and the one tile that is unfinished."""

    def __init__(self, tower: Tower) -> None:
        self.config, self._tower, self._ops = tower.config, tower, tower.ops
        self._encodings: dict[EncodingKey, Tensor] = {}
        self._unfinished: Iterator[list[Tensor]] = iter(())

    def run(self, step: Step) -> None:
        """Waits for each block, so that only one block's scratch is alive at a time."""
        for key in step.evicted_encodings:
            if self._encodings.pop(key, None) is None:
                self._unfinished = iter(())
        for encoding in step.encodings:
            if encoding.blocks.start == 0:
                self._unfinished = self._tower.encode(self._pixels(encoding.tile))
            blocks = self.config.layers * tower_blocks(encoding.tile.tokens * self.config.merge**2)
            for block in encoding.blocks:
                self._ops.submit(kept := next(self._unfinished), ())
                self._ops.wait()
                if block == blocks - 1:
                    (self._encodings[encoding.key],), self._unfinished = kept, iter(())

    def rows(self, chunks: Sequence[tuple[Request, Chunk]]) -> ImageRows | None:
        """Return the encodings for a step of these chunks, or None if none of them is in an image."""
        rows: list[int] = []
        values, first_row = [], 0
        for request, chunk in chunks:
            for tile in tiles_within(request.tiles, chunk.start, chunk.start + chunk.count):
                start, end = max(tile.start, chunk.start), min(tile.end, chunk.start + chunk.count)
                rows += range(first_row + start - chunk.start, first_row + end - chunk.start)
                values.append(
                    self._encodings[encoding_key(request, tile)][start - tile.start : end - tile.start]
                )
            first_row += chunk.count
        return ImageRows(self._ops.xp.array(rows), self._ops.xp.concatenate(values)) if rows else None

    def _pixels(self, tile: Tile) -> NDArray[np.uint8]:
        side = self.config.images.token_pixels
        pixels = np.frombuffer(zlib.decompress(tile.pixels), np.uint8)
        return pixels.reshape(tile.rows * side, tile.columns * side, CHANNELS)


class MropePositions:
    """Gives the positions by which M-RoPE turns the tokens of one sequence with images.

    A tile's tokens share one time, and have their own rows and columns. What follows goes on after the tile's
    longer side, so it lags behind its place in the KV cache.
    """

    def __init__(self, tiles: Sequence[Tile], sections: Sequence[int], pairs: int) -> None:
        self._tiles, self._ends = tiles, [tile.end for tile in tiles]
        skipped = (tile.tokens - max(tile.rows, tile.columns) for tile in tiles)
        self._lags = list(itertools.accumulate(skipped, initial=0))
        # The pairs go round time, row and column, until an axis has had its share. Time takes the rest.
        self._axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]

    def of(self, start: int, count: int) -> NDArray[np.int32]:
        """Return the `rope_positions` of a span."""
        places = np.arange(start, start + count, dtype=np.int32)
        if not (tiles := tiles_within(self._tiles, start, start + count)):
            return places[:, None] - np.int32(self._lag(start))
        positions = np.tile(
            places - np.take(self._lags, np.searchsorted(self._ends, places, "right")), (3, 1)
        )
        for tile in tiles:
            inside = (places >= tile.start) & (places < tile.end)
            rows, columns = np.divmod(places[inside] - tile.start, tile.columns)
            positions[:, inside] = tile.start - self._lag(tile.start) + np.stack([0 * rows, rows, columns])
        by_pair: NDArray[np.int32] = positions[self._axes].T.astype(np.int32)
        return by_pair

    def _lag(self, position: int) -> int:
        return self._lags[bisect.bisect_right(self._ends, position)]
