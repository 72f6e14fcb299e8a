"""Presents the tensors of latent attention as the decoder asks for them, whatever the file's layout is."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import AttentionConfig, Latent
from mlxserve.ops.base import Matrix, Ops
from mlxserve.ops.gguf_blocks import decoded
from mlxserve.sizing.weight_sizes import group_size_for
from mlxserve.weights.matrices import rearranged, with_rows
from mlxserve.weights.reader import Reader

# A quantised matrix has to be quantised again once it is transposed. At this width that adds next to nothing.
_TRANSPOSED_BITS = 8


def rope_order(attention: AttentionConfig, latent: Latent) -> NDArray[np.intp]:
    """Return where the files have each rotated element. Ours turns elements i and i + size / 2."""
    order = np.arange(attention.rotary_size)
    return order.reshape(-1, 2).T.ravel() if latent.is_interleaved else order


def split_queries(
    reader: Reader, block: str, attention: AttentionConfig, latent: Latent, inputs: int
) -> tuple[Matrix, Matrix]:
    """Return the projections to all heads' plain elements, and to their rotated ones."""
    outputs = attention.query_heads * (latent.plain_size + attention.rotary_size)
    both = reader.matrix(f"{block}.{'q_b' if latent.query_rank else 'q'}_proj", outputs, inputs)
    plain, rotary = np.split(
        np.arange(outputs).reshape(attention.query_heads, -1), [latent.plain_size], axis=1
    )
    return with_rows(both, plain), with_rows(both, rotary[:, rope_order(attention, latent)])


def split_kv_b(
    reader: Reader, block: str, attention: AttentionConfig, latent: Latent, ops: Ops
) -> tuple[Matrix, Matrix]:
    """Return each head's matrices from a query to a latent, and from a latent to a value.

    The maker stores one that goes from a latent to every head's key and value. Converters may have split it.
    """
    heads, plain_size = attention.query_heads, latent.plain_size
    both = reader.matrix(
        f"{block}.kv_b_proj", heads * (plain_size + latent.value_size), attention.latent_size
    )
    by_head = rearranged(both, lambda array: array.reshape(heads, -1, array.shape[-1]))
    keys = rearranged(by_head, lambda array: mx.contiguous(array[:, :plain_size]))
    values = rearranged(by_head, lambda array: mx.contiguous(array[:, plain_size:]))
    if not keys.bits:
        return Matrix(mx.contiguous(keys.weight.swapaxes(1, 2))), values
    if keys.scales is None:
        floats = mx.array(decoded(np.asarray(keys.weight), keys.mode)).astype(ops.kv_dtype)
    else:
        form = (keys.group_size, keys.bits, keys.mode)
        floats = mx.dequantize(keys.weight, keys.scales, keys.biases, *form, dtype=ops.kv_dtype)
    transposed, group_size = Matrix(mx.contiguous(floats.swapaxes(1, 2))), group_size_for(plain_size)
    return ops.quantize(transposed, _TRANSPOSED_BITS, group_size) if group_size else transposed, values
