"""Gives every back end what it must know of GGUF's block types, from the `gguf` package."""

import functools
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.gguf.loaded_formats import block_size

Bytes: TypeAlias = NDArray[np.uint8]

_LEVELS = 16
_INFINITE_EXPONENT = 0x7C00
# The offsets of the float16 numbers in a block, where it does not just begin with one.
_HALVES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(
    ("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)
)


def type_id(kind: str) -> int:
    return gguf.GGMLQuantizationType[kind].value


def decoded(blocks: Bytes, kind: str) -> NDArray[np.float32]:
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def are_finite(blocks: Bytes, kind: str) -> bool:
    """Tell whether the blocks stand for finite weights, which only their float16 numbers decide."""
    shorts = blocks.view(np.uint16).reshape(-1, block_size(kind)[1] // 2)
    halves: NDArray[Any]
    if kind == "IQ1_M":  # its scale is spread over the tops of the last four
        halves = shorts[:, -1] & 0xF000 | shorts[:, -2] >> 12 << 8
    else:
        halves = shorts[:, [at // 2 for at in _HALVES_AT.get(kind, (0,))]]
    return bool((halves & _INFINITE_EXPONENT != _INFINITE_EXPONENT).all())


def random_blocks(rng: np.random.Generator, kind: str, *sizes: int) -> Bytes:
    """Return blocks of random bits for a weight of this shape, with scales that keep it below about one."""
    inputs, size_bytes = block_size(kind)
    shorts = rng.integers(0, 2**16, (*sizes[:-1], sizes[-1] // inputs, size_bytes // 2), np.uint16)
    scale = {"Q6_K": 2**-12, "IQ4_XS": 2**-12, "Q5_K": 2**-11}.get(kind, 2**-7 if inputs == 32 else 2**-9)
    for at in _HALVES_AT.get(kind, (0,)):
        halves = (scale * rng.uniform(-1, 1, shorts.shape[:-1])).astype(np.float16).view(np.uint16)
        if kind == "IQ1_M":
            shorts[..., -4:] = (
                shorts[..., -4:] & 0xFFF | halves[..., None] >> np.arange(0, 16, 4, dtype=np.uint16) << 12
            )
        else:
            shorts[..., at // 2] = halves
    return shorts.view(np.uint8).reshape(*sizes[:-1], -1)


@functools.cache
def codebook(kind: str) -> NDArray[np.int32]:
    """Return a type's 16 levels and then its grid, as metal_kernels/gguf_blocks.h reads them."""
    if not kind.startswith("IQ"):
        return np.zeros(_LEVELS, np.int32)
    if kind.startswith("IQ4"):
        return np.array(gguf.quants.IQ4_NL.kvalues, np.int32)
    tables: Any = getattr(gguf.quants, kind)
    tables.init_grid()
    values = np.array(tables.grid_map)
    codes = np.searchsorted(values, tables.grid.reshape(tables.grid_shape)).astype(np.uint8)
    words = codes[:, :4] | codes[:, 4:] << 4 if codes.shape[1] == 8 else codes
    values = np.resize(values, _LEVELS // 2)
    # IQ1's sign chooses an eighth that is added or taken away. Its decoders count in eighths.
    levels = [8 * values + 1, 8 * values - 1] if kind.startswith("IQ1") else [values, -values]
    return np.concatenate([*levels, np.ascontiguousarray(words).view(np.int32).ravel()], dtype=np.int32)
