"""Sorts a model's caches into pages, which hold plain keys and values, and state, which is all the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from mlxserve.runtime.compat.model import CompatModel
from mlxserve.sizing.compat_footprint import GROWTH_TOKENS

_SHORT_PROBES, _LONG_PROBES = (8, 16), (512, 1024)
# For a cache's numbers and shapes in a snapshot.
_HEADER_BYTES_PER_ITEM = 64


def leaves(caches: Sequence[Any]) -> list[Any]:
    """Returns the caches as a flat list, since a layer may have several."""
    return [leaf for cache in caches for leaf in (leaves(cache.caches) if _is_list(cache) else [cache])]


def kind(cache: Any) -> str:
    return type(cache).__name__


def _is_list(cache: Any) -> bool:
    return kind(cache) == "CacheList"


@dataclass(frozen=True)
class _Vectors:
    """Describes the shape of one token's keys, or of its values."""

    heads: int
    width: int
    dtype: mx.Dtype

    @property
    def nbytes(self) -> int:
        return self.heads * self.width * self.dtype.size


@dataclass(frozen=True)
class PagedLeaf:
    """Copies one cache to and from pages. As bytes, each token is a row: its keys, then its values."""

    index: int
    keys: _Vectors
    values: _Vectors

    @property
    def row_bytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def read(self, cache: Any, row: int, length: int, tokens: range) -> NDArray[np.uint8]:
        """Reads tokens from a lone or batched cache, where the row has `length` tokens after its padding."""
        padding = cache.size() - length
        wanted = slice(padding + tokens.start, padding + tokens.stop)
        parts = [array[row, :, wanted].swapaxes(0, 1).flatten(1) for array in (cache.keys, cache.values)]
        return np.concatenate([np.asarray(part.view(mx.uint8)) for part in parts], axis=1)

    def fill(self, cache: Any, content: bytes) -> None:
        rows = np.frombuffer(content, np.uint8).reshape(-1, self.row_bytes)
        arrays = [
            mx.contiguous(
                mx.array(part).view(form.dtype).reshape(1, len(rows), form.heads, -1).swapaxes(1, 2)
            )
            for part, form in zip(
                np.split(rows, [self.keys.nbytes], 1), (self.keys, self.values), strict=True
            )
        ]
        mx.eval(arrays)
        cache.state = (*arrays, len(rows))


@dataclass(frozen=True)
class Layout:
    """Says which of a model's caches go into pages, and which are state."""

    paged: tuple[PagedLeaf, ...]
    state_indices: tuple[int, ...]
    state_bytes: int
    """The size of one sequence's state, at its largest."""
    other_bytes_per_token: int
    """The size of the caches that grow, and are not plain keys and values."""
    is_reusable: bool
    has_window: bool

    @property
    def bytes_per_token(self) -> int:
        return sum(leaf.row_bytes for leaf in self.paged) + self.other_bytes_per_token


def probe_layout(model: CompatModel) -> Layout:
    """Finds a model's layout. Only shapes are read, so on a lazy model nothing is computed."""
    paged, state_bytes, others = [], {}, []
    short, probed = (_caches_after(model, tokens) for tokens in _SHORT_PROBES)
    for index, cache in enumerate(probed):
        if kind(cache) == "KVCache" and cache.empty():  # its layer reads another's
            continue
        if kind(cache) == "KVCache" and cache.offset == _SHORT_PROBES[-1]:
            paged.append(PagedLeaf(index, _vectors(cache.keys), _vectors(cache.values)))
        elif window := _window_tokens(cache):
            row_bytes = 0 if cache.empty() else _vectors(cache.keys).nbytes + _vectors(cache.values).nbytes
            state_bytes[index] = window * row_bytes
        elif kind(cache) == "ArraysCache" and cache.nbytes == short[index].nbytes:
            state_bytes[index] = cache.nbytes
        else:
            others.append(index)
    headers_bytes = _HEADER_BYTES_PER_ITEM * sum(len(tree_flatten(probed[i].state)) for i in state_bytes)
    other_fixed_bytes, other_bytes_per_token = _growth(model, others) if others else (0, 0)
    return Layout(
        tuple(paged),
        tuple(state_bytes),
        sum(state_bytes.values()) + headers_bytes + other_fixed_bytes,
        other_bytes_per_token,
        is_reusable=not others,
        has_window=bool(others) or any(map(_window_tokens, probed)),
    )


def _caches_after(model: CompatModel, tokens: int) -> list[Any]:
    caches = model.new_caches()
    model.logits(mx.zeros((1, tokens), mx.int32), caches)
    return leaves(caches)


def _vectors(array: mx.array) -> _Vectors:
    return _Vectors(array.shape[1], array.shape[3], array.dtype)


def _window_tokens(cache: Any) -> int:
    if kind(cache) == "ChunkedKVCache":
        return int(cache.chunk_size) + GROWTH_TOKENS
    return cache.max_size if kind(cache) == "RotatingKVCache" else 0


def _growth(model: CompatModel, indices: list[int]) -> tuple[int, int]:
    """Returns the fixed bytes of these caches, and those for each token."""
    probes = [_caches_after(model, tokens) for tokens in _LONG_PROBES]
    shorter, longer = (sum(caches[index].nbytes for index in indices) for caches in probes)
    per_token = -((shorter - longer) // (_LONG_PROBES[1] - _LONG_PROBES[0]))
    return max(shorter - per_token * _LONG_PROBES[0], 0), per_token
