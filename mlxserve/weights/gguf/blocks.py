"""GGML's block types, unpacked into affine groups that MLX can run.

Each function takes [blocks, bytes]. Its docstring gives the layout of a block, with sizes in bytes.
"""

from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.gguf.loaded_formats import MERGED_GROUP_SIZE
from mlxserve.weights.gguf.bits import Bytes, Floats, columns, fields, half_at

_IQ4_VALUES = np.array(gguf.quants.IQ4_NL.kvalues, np.int8)


class Groups(NamedTuple):
    """Holds codes, scales and biases, each in the order of the weights, which are `scale * code + bias`."""

    codes: Bytes
    scales: Floats
    biases: Floats


def q4_0(blocks: Bytes) -> Groups:
    """scale 2 | codes 16"""
    return _centred(_nibbles(blocks, 2), half_at(blocks, 0), bits=4)


def q4_1(blocks: Bytes) -> Groups:
    """scale 2 | bias 2 | codes 16"""
    return Groups(_nibbles(blocks, 4), half_at(blocks, 0), half_at(blocks, 2))


def q5_0(blocks: Bytes) -> Groups:
    """scale 2 | top bits 4 | low bits 16"""
    return _centred(_five_bit_codes(blocks, 2), half_at(blocks, 0), bits=5)


def q5_1(blocks: Bytes) -> Groups:
    """scale 2 | bias 2 | top bits 4 | low bits 16"""
    return Groups(_five_bit_codes(blocks, 4), half_at(blocks, 0), half_at(blocks, 2))


def q8_0(blocks: Bytes) -> Groups:
    """scale 2 | signed codes 32"""
    return _signed(columns(blocks, 2, 34).view(np.int8), half_at(blocks, 0), bits=8)


def q4_k(blocks: Bytes) -> Groups:
    """scale 2 | minimum 2 | factors 12 | codes 128"""
    return Groups(fields(columns(blocks, 16, 144), 4, 32), *_k_scales_and_biases(blocks))


def q5_k(blocks: Bytes) -> Groups:
    """scale 2 | minimum 2 | factors 12 | top bits 32 | low bits 128"""
    codes = fields(columns(blocks, 48, 176), 4, 32) | fields(columns(blocks, 16, 48), 1, 32) * np.uint8(16)
    return Groups(codes, *_k_scales_and_biases(blocks))


def q3_k(blocks: Bytes) -> Groups:
    """top bits 32 | low bits 64 | factors' low bits 8 | factors' top bits 4 | scale 2"""
    codes = fields(columns(blocks, 32, 96), 2, 32) | fields(columns(blocks, 0, 32), 1, 32) * np.uint8(4)
    factors = fields(columns(blocks, 96, 104), 4, 8) | fields(columns(blocks, 104, 108), 2, 4) * np.uint8(16)
    steps = half_at(blocks, 108) * (factors.view(np.int8) - 32)
    return _merged(codes.view(np.int8) - 4, steps, from_bits=3, bits=6)


def q6_k(blocks: Bytes) -> Groups:
    """low bits 128 | top bits 64 | signed factors 16 | scale 2"""
    codes = fields(columns(blocks, 0, 128), 4, 64) | fields(columns(blocks, 128, 192), 2, 32) * np.uint8(16)
    steps = half_at(blocks, 208) * columns(blocks, 192, 208).view(np.int8)
    return _merged(codes.view(np.int8) - 32, steps, from_bits=6, bits=8)


def iq4_nl(blocks: Bytes) -> Groups:
    """scale 2 | codebook indices 16"""
    return _signed(_IQ4_VALUES.take(_nibbles(blocks, 2)), half_at(blocks, 0), bits=8)


def iq4_xs(blocks: Bytes) -> Groups:
    """scale 2 | factors' top bits 2 | factors' low bits 4 | codebook indices 128"""
    index = np.arange(8, dtype=np.uint16)
    top = columns(blocks, 2, 4).view(np.uint16) >> 2 * index & 3
    low = columns(blocks, 4, 8).view(np.uint32) >> 4 * index & 15
    steps = half_at(blocks, 0) * ((low | top << 4).astype(np.int8) - 32)
    return _merged(_IQ4_VALUES.take(fields(columns(blocks, 8, 136), 4, 16)), steps, from_bits=8, bits=6)


def mxfp4(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """exponent 1 | codes 16. MLX has the same format, so this returns only the codes and the exponents."""
    return _nibbles(blocks, 1), columns(blocks, 0, 1)


def tq1_0(blocks: Bytes) -> Groups:
    """base-3 digits 52 | scale 2"""
    signs = np.sign(gguf.quants.TQ1_0.dequantize_blocks(blocks)).astype(np.int8)
    return _signed(signs, abs(half_at(blocks, 52)).repeat(2, axis=1), bits=2)


def tq2_0(blocks: Bytes) -> Groups:
    """codes 64 | scale 2"""
    scales = half_at(blocks, 64).repeat(2, axis=1)
    return Groups(fields(columns(blocks, 0, 64), 2, 32), scales, -scales)


def _centred(codes: Bytes, scales: Floats, bits: int) -> Groups:
    return Groups(codes, scales, scales * np.float32(-(2 ** (bits - 1))))


def _signed(values: NDArray[np.int8], scales: Floats, bits: int) -> Groups:
    return _centred(values.view(np.uint8) + np.uint8(2 ** (bits - 1)), scales, bits)


def _nibbles(blocks: Bytes, start: int) -> Bytes:
    return fields(columns(blocks, start, start + 16), 4, 16)


def _five_bit_codes(blocks: Bytes, start: int) -> Bytes:
    top = np.unpackbits(columns(blocks, start, start + 4), bitorder="little").reshape(len(blocks), -1)
    return _nibbles(blocks, start + 4) | top * np.uint8(16)


def _k_scales_and_biases(blocks: Bytes) -> tuple[Floats, Floats]:
    """Eight 6-bit factors of each kind. The first four have a byte each, and share it with the top bits of
    the last four, whose low bits are in the last word."""
    words = columns(blocks, 4, 16).view(np.uint32)

    def factors(first: NDArray[np.integer], low: NDArray[np.integer]) -> Bytes:
        last = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.uint8)

    scales = half_at(blocks, 0) * factors(words[:, 0], words[:, 2])
    return scales, -half_at(blocks, 2) * factors(words[:, 1], words[:, 2] >> 4)


def _merged(values: NDArray[np.int8], steps: Floats, from_bits: int, bits: int) -> Groups:
    """Puts runs of signed `values`, each with a step of its own, on the grid of their group's coarsest run.

    With two more bits that run stays exact, and the others move by at most an eighth of its step. So even
    beside an outlier, the error of four runs grows by no more than sqrt(1 + 3 / 16) = 1.09.
    """
    run = values.size // steps.size
    steps = steps.reshape(-1, MERGED_GROUP_SIZE // run)
    coarsest = np.take_along_axis(steps, abs(steps).argmax(axis=1, keepdims=True), axis=1)
    scales = coarsest * np.float32(2.0 ** (from_bits - bits))
    codes = values.reshape(-1, run).astype(np.float32)
    codes *= (steps / np.where(scales == 0, np.float32(1), scales)).reshape(-1, 1)
    codes.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=codes)
    return _signed(np.rint(codes, out=codes).astype(np.int8), scales, bits)
