"""Moves narrow codes in and out of bytes. Every function takes and gives one row for each block."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]


def columns(blocks: Bytes, start: int, stop: int) -> Bytes:
    """Return a contiguous copy. NumPy moves one wide element much faster than a short run of bytes."""
    return blocks[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


def half_at(blocks: Bytes, start: int) -> Floats:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def fields(data: Bytes, bits: int, run_bytes: int) -> Bytes:
    """Return one code a byte, in GGML's order: the lowest field of every byte in a run, then the next."""
    run = np.dtype(f"V{run_bytes}")
    words = data.reshape(-1).view(np.uint32)
    mask = np.uint32((2**bits - 1) * 0x01010101)
    codes = np.empty((data.size // run_bytes, 8 // bits), run)
    for index in range(8 // bits):
        codes[:, index] = (words >> np.uint32(index * bits) & mask).view(run)
    return codes.view(np.uint8).reshape(len(data), -1)


def bit_stream(codes: Bytes, bits: int) -> Bytes:
    """MLX's packing: little-endian, with no gaps. Neighbours join in pairs until they fill whole bytes."""
    joined: NDArray[Any] = codes.reshape(-1)
    while bits % 8:
        half_bits = 8 * joined.itemsize
        pairs = joined.view(f"u{2 * joined.itemsize}")
        joined = pairs & 2**bits - 1 | pairs >> half_bits << bits
        bits *= 2
    return columns(joined.view(np.uint8).reshape(len(joined), -1), 0, bits // 8).reshape(len(codes), -1)
