"""Runs a model's matrices on the CPU kernels, as stock MLX multiplies most formats one number at a time."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxserve.ops.base import Matrix
from mlxserve.ops.cpu.ops import CpuOps, CpuRouting
from mlxserve.ops.cpu.weights import Floats
from mlxserve.runtime.compat.modules import ModuleProxy, is_embedding, is_experts

_PLAIN = ("Linear", "QuantizedLinear", "Embedding", "QuantizedEmbedding")
_GROUP_SIZES = (32, 64, 128)


def is_packable(module: Any) -> bool:
    """Tells whether the kernels can replace a module. A subclass may do more than multiply, so cannot."""
    if not (any(type(module) is getattr(nn, name) for name in _PLAIN) or is_experts(module)):
        return False
    return not hasattr(module, "bits") or (module.mode == "affine" and module.group_size in _GROUP_SIZES)


class _Packed(ModuleProxy):
    """Replaces a module by a packed matrix. The module stays unevaluated, unless its weight is read."""

    def __init__(self, module: Any, matrix: Matrix, ops: CpuOps, dtype: mx.Dtype) -> None:
        super().__init__(module)
        self._ops, self._dtype = ops, dtype
        self.packed = ops.load_linear([matrix])

    def as_linear(self, x: mx.array) -> mx.array:
        out = self._ops.linear(_rows(x), self.packed)
        return mx.array(out.reshape(*x.shape[:-1], -1), x.dtype)


class _Linear(_Packed):
    """Replaces a linear layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x)


class _Embedding(_Packed):
    """Replaces an embedding."""

    def __call__(self, tokens: mx.array) -> mx.array:
        out = self._ops.embed(np.asarray(tokens, np.int32).reshape(-1), self.packed)
        return mx.array(out.reshape(*tokens.shape, -1), self._dtype)


class _Experts(_Packed):
    """Replaces one matrix of each of a layer's experts."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """As in `gather_mm`, the indices and all but the last two axes of `x` are broadcast together."""
        shape = np.broadcast_shapes(x.shape[:-1], (*indices.shape, 1))
        # A row that all of a token's experts take is not copied for each.
        is_shared = x.shape[:-1] == (*shape[:-2], 1, 1)
        rows = _rows(x if is_shared else mx.broadcast_to(x, (*shape, x.shape[-1])))
        experts = np.ascontiguousarray(np.broadcast_to(np.asarray(indices)[..., None], shape), np.int32)
        routing = CpuRouting(experts.reshape(len(rows), -1), np.empty(0, np.float32))
        out = self._ops.expert_linear(rows, self.packed, routing, per_token=True)
        result = mx.array(out.reshape(*shape, -1), x.dtype)
        return result + self["bias"][indices][..., None, :].astype(x.dtype) if "bias" in self else result


def pack(module: Any, stored: Any, ops: CpuOps, dtype: mx.Dtype) -> _Packed:
    """Packs a module for the kernels from `stored`, its form in the files, which can then be dropped."""
    bits, group_size = getattr(stored, "bits", 0), getattr(stored, "group_size", 0)
    bias = None if is_experts(module) else stored.get("bias")
    matrix = Matrix(stored.weight, stored.get("scales"), stored.get("biases"), bits, group_size, bias)
    if hasattr(module, "bits") and not bits:
        matrix = ops.quantize(matrix, module.bits, module.group_size)
    kind = _Experts if is_experts(module) else _Embedding if is_embedding(module) else _Linear
    return kind(module, matrix, ops, dtype)


def _rows(x: mx.array) -> Floats:
    return np.ascontiguousarray(x.astype(mx.float32)).reshape(-1, x.shape[-1])
