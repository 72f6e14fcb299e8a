"""Factors that are folded into the norms of queries and keys."""

import mlx.core as mx
import numpy as np

from mlxserve.ops.base import HeadNorms, Ops

# Further than this, float16 queries could leave their range.
_MAX_EXPONENT = 10


def balanced(ops: Ops, norms: HeadNorms) -> HeadNorms:
    """The same scores, with the size of each channel moved from the keys' norm to the queries'.

    Qwen3's key norms have a few weights far above the rest, which would leave the other channels almost no
    int8 codes. RoPE mixes the channels of a pair, so they share a factor. It is a power of two, and so exact.
    """
    query, key = (np.array(weight.astype(ops.xp.float32)) for weight in (norms.query, norms.key))
    sizes = np.abs(key).reshape(2, -1).max(axis=0)
    exponents = np.round(np.log2(np.where(sizes > 0, sizes, 1))).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    factors = np.tile(np.exp2(exponents), 2)
    return HeadNorms(
        ops.load_vector(mx.array(query * factors)), ops.load_vector(mx.array(key / factors)), norms.eps
    )


def with_rotated_gain(ops: Ops, norms: HeadNorms, rotary_size: int, gain: float) -> HeadNorms:
    """YaRN lengthens only the pairs that turn, which begin each half of a head."""
    halves = np.array(norms.query.astype(ops.xp.float32)).reshape(2, -1)
    halves[:, : rotary_size // 2] *= gain
    return HeadNorms(ops.load_vector(mx.array(halves.ravel())), norms.key, norms.eps)
