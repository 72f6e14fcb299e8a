"""Presents a hybrid model's tensors in the one layout that the decoder knows, whatever the file's is."""

import functools
import re
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.hybrid import HybridConfig
from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix
from mlxserve.weights.matrices import rearranged
from mlxserve.weights.reader import Reader

Order = NDArray[np.intp]

# transformers stores these less one. mlx-lm and llama.cpp add it when they convert a model.
_CENTRED_NORMS = re.compile(r"(layernorm|[qk]_norm|^model\.norm)\.weight$")


class HybridReader:
    """A `Reader` that differs from the one inside it in these ways:

    - `self_attn.q_proj` is the queries alone, and `self_attn.gate_proj` the gates stored between them.
    - A head's rotated elements are spread over both its halves, where our RoPE looks for pairs.
    - A recurrent layer has the four projections of Qwen3.5, and value heads that share a key are neighbours.
    - Its convolution is [taps, channels], and `log_decay` stands for -exp(A_log).
    """

    def __init__(self, checkpoint: Checkpoint, hybrid: HybridConfig, inner: Reader) -> None:
        self._inner, self._origin = inner, checkpoint.path
        self._shape, self._head_size = hybrid.shape, checkpoint.config.head_size
        self._head_order = _pairs_apart(self._head_size, hybrid.rotary_size)
        self._is_gguf = checkpoint.format == "gguf"
        # Converting to MLX both turns the convolution and adds the one, so the first shows the second.
        self._is_original = not self._is_gguf and any(
            name.endswith("conv1d.weight") and entry.shape[-1:] != (1,)
            for name, entry in checkpoint.tensors.items()
        )
        self._is_tiled = hybrid.has_tiled_values
        self._split_off: dict[str, Matrix] = {}

    @property
    def unread(self) -> set[str]:
        return self._inner.unread

    @property
    def read_bytes(self) -> int:
        return self._inner.read_bytes

    def has(self, name: str) -> bool:
        return self._inner.has(name)

    def conversions(self) -> list[str]:
        return self._inner.conversions()

    def experts(self, module: str, count: int, outputs: int, inputs: int) -> Iterator[Matrix]:
        return self._inner.experts(module, count, outputs, inputs)

    def floats(self, name: str, *shape: int) -> mx.array:
        if name.endswith(".conv1d.weight"):
            return self._convolution(name, *shape)
        if name.endswith(".log_decay"):
            stored = self._inner.floats(name.replace("log_decay", "A_log"), *shape).astype(mx.float32)
            return (stored if self._is_gguf else -mx.exp(stored))[mx.array(self._value_order(1))]
        vector = self._inner.floats(name, *shape)
        if name.endswith(".dt_bias"):
            return vector[mx.array(self._value_order(1))]
        if self._is_original and _CENTRED_NORMS.search(name):
            vector = vector.astype(mx.float32) + 1
        return vector[mx.array(self._head_order)] if ".self_attn." in name else vector

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        block, _, part = module.rpartition(".")
        if module in self._split_off:
            return self._split_off.pop(module)
        if part == "q_proj":
            both = self._inner.matrix(module, 2 * outputs, inputs)
            heads = np.arange(2 * outputs).reshape(-1, 2, self._head_size)
            self._split_off[f"{block}.gate_proj"] = _rows(both, heads[:, 1])
            return _rows(both, heads[:, 0, self._head_order])
        if part in ("in_proj_qkv", "in_proj_b") and not self._inner.has(f"{module}.weight"):
            fused = f"{block}.in_proj_{'qkvz' if part == 'in_proj_qkv' else 'ba'}"
            if self._inner.has(f"{fused}.weight"):
                return self._unfused(fused, inputs)
        matrix = self._inner.matrix(module, outputs, inputs)
        if part == "k_proj":
            return _rows(matrix, np.arange(outputs).reshape(-1, self._head_size)[:, self._head_order])
        return self._untiled(part, matrix) if self._is_tiled and block.endswith("linear_attn") else matrix

    def _convolution(self, name: str, taps: int, channels: int) -> mx.array:
        stored = (taps,) if self._is_gguf else (1, taps) if self._is_original else (taps, 1)
        by_channel = self._inner.floats(name, channels, *stored).reshape(channels, taps)
        return by_channel[mx.array(self._channel_order())].T

    def _unfused(self, module: str, inputs: int) -> Matrix:
        """Qwen3-Next stores all that belongs to one key head together. Returns the first of the two parts."""
        shape, block = self._shape, module.rpartition(".")[0]
        group = shape.value_heads // shape.key_heads
        sizes, last = [group, group], "a"
        if module.endswith("qkvz"):
            sizes, last = [shape.key_size] * 2 + [group * shape.value_size] * 2, "z"
        fused = self._inner.matrix(module, shape.key_heads * sum(sizes), inputs)
        by_key = np.arange(fused.outputs).reshape(shape.key_heads, -1)
        *first, second = np.split(by_key, np.cumsum(sizes[:-1]), axis=1)
        self._split_off[f"{block}.in_proj_{last}"] = _rows(fused, second)
        return _rows(fused, np.concatenate([part.ravel() for part in first]))

    def _untiled(self, part: str, matrix: Matrix) -> Matrix:
        heads, size = self._shape.value_heads, self._shape.value_size
        if part == "in_proj_qkv":
            return _rows(matrix, self._channel_order())
        if part != "out_proj":
            return _rows(matrix, self._value_order(matrix.outputs // heads))
        if heads == self._shape.key_heads:
            return matrix
        if matrix.bits and size % matrix.group_size:
            raise UserError(
                f"{self._origin}: value heads of {size} elements cannot be reordered once they are quantised "
                f"in groups of {matrix.group_size}. Use an unquantised file, with --quantize if you like."
            )
        order = mx.array(self._value_order(1))
        return rearranged(matrix, lambda array: array.reshape(len(array), heads, -1)[:, order].flatten(1))

    def _value_order(self, size: int) -> Order:
        """Where the file has each element, for `size` of them in every value head."""
        stored = np.arange(self._shape.value_heads * size)
        return (
            stored.reshape(-1, self._shape.key_heads, size).swapaxes(0, 1).ravel()
            if self._is_tiled
            else stored
        )

    def _channel_order(self) -> Order:
        first_value = 2 * self._shape.keys
        return np.concatenate(
            [np.arange(first_value), first_value + self._value_order(self._shape.value_size)]
        )


def _pairs_apart(head_size: int, rotary_size: int) -> Order:
    """Scores do not depend on the order of a head's elements, as long as queries and keys agree on it."""
    turning, still = (np.split(part, 2) for part in np.split(np.arange(head_size), [rotary_size]))
    return np.concatenate([turning[0], still[0], turning[1], still[1]])


def _rows(matrix: Matrix, order: Order) -> Matrix:
    return rearranged(matrix, functools.partial(mx.take, indices=mx.array(order.ravel()), axis=0))
