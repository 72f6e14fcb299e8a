"""A sequence's state as bytes:  header's length (32 bits, little-endian) | JSON header | each array in turn.

The header is each cache's `state`, with {"dtype", "shape"} in the place of an array.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlxserve.compat.layout import kind
from mlxserve.ops.base import dtype_name

_LENGTH_BYTES = 4


def trim_window(cache: Any) -> None:
    """After a chunk, a window's cache holds the chunk as well."""
    if cache.empty():
        return
    if kind(cache) == "RotatingKVCache" and cache.keys.shape[2] > cache.max_size:
        cache.state = cache.merge([cache]).extract(0).state
    elif kind(cache) == "ChunkedKVCache" and cache.offset - cache.start_position > cache.chunk_size:
        cache.maybe_trim_front()
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)


def encode_state(caches: Sequence[Any]) -> bytes:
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
