"""Implements the int8 KV format in plain MLX: a head is head_size / 4 words of codes, and then its scale.

The pool holds 32-bit words because Metal scatters anything narrower by compare-and-swap.
"""

import mlx.core as mx

from mlxserve.checkpoint.layer_spec import kv_vector_bytes

CODES_PER_WORD = 4
_LARGEST_CODE = 127


def head_words(head_size: int) -> int:
    return kv_vector_bytes(head_size, mx.int8.size, int8_kv=True) // mx.uint32.size


def pack(heads: mx.array) -> mx.array:
    heads = heads.astype(mx.float32)
    scales = mx.abs(heads).max(axis=-1, keepdims=True) / _LARGEST_CODE
    codes = mx.round(heads / mx.where(scales > 0, scales, 1)).astype(mx.int8)
    return mx.concatenate([codes.view(mx.uint32), scales.view(mx.uint32)], axis=-1)


def unpack(words: mx.array, dtype: mx.Dtype, latent_size: int = 0) -> mx.array:
    """A latent is packed apart from the key that follows it."""
    if latent_size:
        parts = mx.split(words, [head_words(latent_size)], axis=-1)
        return mx.concatenate([unpack(part, dtype) for part in parts], axis=-1)
    # Multiplied in `dtype`: a float32 copy of a deep context would take much of what int8 saves.
    codes = words.view(mx.int8)[..., :-CODES_PER_WORD]
    return codes.astype(dtype) * words[..., -1:].view(mx.float32).astype(dtype)
