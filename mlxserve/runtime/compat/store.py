"""Keeps the contents of the scheduler's pages, when each running sequence has caches of its own.

A full page lives in the caches of the running sequences that hold it, or else here, never both: it moves in
when a sequence starts and out when the last one leaves. A page of keys and values is each paged cache's rows
in turn. A snapshot is its unfinished page, and then its state cut into pages.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlxserve import system
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.ops.base import dtype_name
from mlxserve.runtime.compat.batches import Batch
from mlxserve.runtime.compat.layout import Layout, PagedLeaf, kind, leaves
from mlxserve.runtime.compat.model import CompatModel

_LENGTH_BYTES = 4


def trim_window(cache: Any) -> None:
    """Cuts a window's cache back to its size, since after a chunk it holds the chunk as well."""
    if cache.empty():
        return
    if kind(cache) == "RotatingKVCache" and cache.keys.shape[2] > cache.max_size:
        cache.state = cache.merge([cache]).extract(0).state
    elif kind(cache) == "ChunkedKVCache" and cache.offset - cache.start_position > cache.chunk_size:
        cache.maybe_trim_front()
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)


def encode_state(caches: Sequence[Any]) -> bytes:
    """Returns the caches' state as bytes: a JSON header after its length, and then the arrays.

    The header is each cache's `state`, with {"dtype", "shape"} in the place of an array.
    """
    arrays: list[mx.array] = []

    def describe(item: Any) -> Any:
        if not isinstance(item, mx.array):
            return item
        arrays.append(item.reshape(-1).view(mx.uint8))
        return {"dtype": dtype_name(item.dtype), "shape": item.shape}

    header = json.dumps(tree_map(describe, [cache.state for cache in caches])).encode()
    mx.eval(arrays)
    data = (np.ascontiguousarray(array).data for array in arrays)
    return b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *data])


def decode_state(caches: Sequence[Any], content: bytes) -> None:
    offset = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")

    def next_array(description: dict[str, Any]) -> mx.array:
        nonlocal offset
        dtype, shape = getattr(mx, description["dtype"]), description["shape"]
        data = np.frombuffer(content, np.uint8, math.prod(shape) * dtype.size, offset)
        offset += len(data)
        return mx.array(data).view(dtype).reshape(shape)

    states = json.loads(content[_LENGTH_BYTES:offset], object_hook=next_array)
    for cache, state in zip(caches, states, strict=True):
        cache.state = state


class PrivateStore:
    """Implements `PageStore` by copying pages into and out of mlx-lm's caches."""

    def __init__(self, model: CompatModel, layout: Layout, limits: SchedulerConfig, page_bytes: int) -> None:
        self._model = model
        self._layout = layout
        self.page_tokens = limits.page_tokens
        self._page_bytes = page_bytes
        self._keeps_pages = limits.prefix_caching
        self._stored: dict[int, list[bytes]] = {}
        """Pages that have left a sequence are in parts, one for each paged cache, to be moved one by one."""
        self._tables: dict[int, list[int]] = {}
        self.batches: dict[int, Batch] = {}
        """The batch of each running sequence, by the sequence's id."""

    def reserve(self, pages: int) -> None:
        """Does nothing, since a page takes memory only while it has contents."""

    def read(self, pages: Sequence[int]) -> list[bytes]:
        sources = self._sources(pages)
        copies = [self._copy(leaf, sources) for leaf in self._layout.paged]
        stored = self._stored
        return [
            b"".join(stored[page] if page in stored else [each[page] for each in copies]) for page in pages
        ]

    def write(self, contents: Mapping[int, bytes]) -> None:
        self._stored |= {page: [content] for page, content in contents.items()}

    def save(self, sequence_id: int, pages: Sequence[int]) -> None:
        batch = self.batches[sequence_id]
        caches, row, length = leaves(batch.caches), batch.row(sequence_id), batch.lengths[sequence_id]
        tail = range(length - length % self.page_tokens, length)
        self._stored[pages[0]] = [
            leaf.read(caches[leaf.index], row, length, tail).tobytes() for leaf in self._layout.paged if tail
        ] or [b""]
        if indices := self._layout.state_indices:
            state = encode_state(
                [caches[i].extract(row) if batch.has_several_rows else caches[i] for i in indices]
            )
            if len(state) > (len(pages) - 1) * self._page_bytes:
                raise ValueError(f"a state of {len(state)} bytes has outgrown its snapshot")
            for index, page in enumerate(pages[1:]):
                self._stored[page] = [state[index * self._page_bytes : (index + 1) * self._page_bytes]]

    def vacate(self, sequence_id: int) -> None:
        batch = self.isolate(sequence_id)
        full_pages = self._full_pages(sequence_id) if self._keeps_pages else []
        del self.batches[sequence_id], self._tables[sequence_id]
        held = {page for other in self.batches for page in self._full_pages(other)}
        leaving = {index: page for index, page in enumerate(full_pages) if page not in held}
        self._stored |= {page: [] for page in leaving.values()}
        caches = leaves(batch.caches)
        for leaf in self._layout.paged if leaving else ():
            for page, part in self._parts(leaf, batch, sequence_id, leaving).items():
                self._stored[page].append(part)
            caches[leaf.index].state = (None, None, 0)

    def isolate(self, sequence_id: int) -> Batch:
        if (batch := self.batches[sequence_id]).has_several_rows:
            self.batches[sequence_id] = batch = batch.split_off(sequence_id)
        return batch

    def discard(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._stored.pop(page, None)

    def add_pages(self, sequence_id: int, pages: Sequence[int]) -> None:
        self.discard(pages)
        self._tables[sequence_id] += pages

    def admit(self, sequence_id: int, length: int, pages: Sequence[int], snapshot: Sequence[int]) -> None:
        """Gives a sequence caches that hold its first `length` tokens."""
        batch = Batch(sequence_id, length, self._model.new_caches())
        caches, shared = leaves(batch.caches), pages[: length // self.page_tokens]
        sources = self._sources(shared)
        moving = {page: self._split(self._stored.pop(page)) for page in shared if page in self._stored}
        tail = self._split(self._stored[snapshot[0]]) if snapshot else None
        for leaf in reversed(self._layout.paged if length else ()):
            parts = self._copy(leaf, sources) | {page: each.pop() for page, each in moving.items()}
            leaf.fill(caches[leaf.index], b"".join([*map(parts.pop, shared), tail.pop() if tail else b""]))
        if len(snapshot) > 1:
            state = b"".join(part for page in snapshot[1:] for part in self._stored[page])
            decode_state([caches[index] for index in self._layout.state_indices], state)
        self.batches[sequence_id], self._tables[sequence_id] = batch, list(pages)

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        self.discard(moves.values())
        moved = {moves.get(page, page): parts for page, parts in self._stored.items()}
        self._stored = {page: parts for page, parts in moved.items() if page < pages}
        self._tables = {id_: [moves.get(page, page) for page in table] for id_, table in self._tables.items()}
        system.release_freed_memory()

    def _full_pages(self, sequence_id: int) -> list[int]:
        length = self.batches[sequence_id].lengths[sequence_id]
        return self._tables[sequence_id][: length // self.page_tokens]

    def _sources(self, pages: Iterable[int]) -> dict[int, dict[int, int]]:
        """Finds pages that are not stored here. Returns, by a holder's id, its pages by their index."""
        wanted = set(pages) - self._stored.keys()
        sources: dict[int, dict[int, int]] = defaultdict(dict)
        for sequence_id in self.batches if wanted else ():
            for index, page in enumerate(self._full_pages(sequence_id)):
                if page in wanted:
                    wanted.remove(page)
                    sources[sequence_id][index] = page
        return sources

    def _copy(self, leaf: PagedLeaf, sources: Mapping[int, Mapping[int, int]]) -> dict[int, bytes]:
        parts: dict[int, bytes] = {}
        for sequence_id, pages in sources.items():
            parts |= self._parts(leaf, self.batches[sequence_id], sequence_id, pages)
        return parts

    def _parts(
        self, leaf: PagedLeaf, batch: Batch, sequence_id: int, pages: Mapping[int, int]
    ) -> dict[int, bytes]:
        first, size = min(pages), self.page_tokens
        tokens = range(first * size, (max(pages) + 1) * size)
        cache = leaves(batch.caches)[leaf.index]
        rows = leaf.read(cache, batch.row(sequence_id), batch.lengths[sequence_id], tokens)
        return {page: rows[(index - first) * size :][:size].tobytes() for index, page in pages.items()}

    def _split(self, parts: list[bytes]) -> list[bytes]:
        """Returns a page's contents as a new list, with a part for each paged cache."""
        if len(parts) != 1 or not self._layout.paged:
            return list(parts)
        tokens = len(parts[0]) // self._layout.bytes_per_token
        ends = accumulate((leaf.row_bytes * tokens for leaf in self._layout.paged), initial=0)
        return [parts[0][start:end] for start, end in pairwise(ends)]
