"""Packs MLX's matrices into the layout that the CPU kernels multiply."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix, joined_adapter
from mlxserve.ops.cpu.memory import Arena
from mlxserve.ops.gguf_blocks import codebook, type_id

if TYPE_CHECKING:
    import mlxserve.ops._cpu as _cpu

Floats: TypeAlias = NDArray[np.float32]

# In the order of FloatType in cpu_kernels/kernels.h.
_FLOAT_TYPES = (mx.float32, mx.float16, mx.bfloat16)
# In the order of Coding there. Centred is affine with a zero for its middle code, as most GGUF types are.
_CODINGS = ("affine", "centred", "mxfp4", "nvfp4")
# kFirstGgufCoding in cpu_kernels/calls.h.
_FIRST_GGUF_CODING = 100
_COMPARED_GROUPS = 1 << 16
_WIDEST_PANEL = 64


class Format(NamedTuple):
    """Tells the kernels how a matrix is stored."""

    outputs: int
    inputs: int
    bits: int
    group_size: int
    float_type: int
    """Of the scales and biases, or of unquantised weights."""
    coding: int = 0
    """Only affine weights keep biases."""


class Part(NamedTuple):
    """Holds outputs that have one format, packed as cpu_kernels/weights.h describes."""

    format: Format
    packed: NDArray[np.uint8]
    """With a row for each expert, if there are experts."""
    bias: Floats | None
    first_output: int


@dataclass(frozen=True, slots=True)
class CpuLinear:
    """Holds a linear layer as one part for each run of outputs that share a format."""

    parts: tuple[Part, ...]
    outputs: int
    nbytes: int
    """This leaves out the zeros that fill a last panel, whose width depends on the processor."""
    input_order: NDArray[np.int32] | None = None
    adapter: "tuple[CpuLinear, CpuLinear] | None" = None


class Packer:
    """Quantises and packs matrices, into memory of its own."""

    def __init__(self, kernels: ModuleType, context: "_cpu.Context") -> None:
        """`kernels` is the extension, which may not have been built."""
        self._kernels, self._context = kernels, context
        self._arena = Arena()
        self.padding_bytes = 0

    def quantize(self, matrix: Matrix, bits: int, group_size: int) -> Matrix:
        dtype = matrix.weight.dtype
        source = _bytes(matrix.weight).reshape(-1, matrix.inputs * dtype.size)
        form = Format(len(source), matrix.inputs, bits, group_size, float_type(dtype))
        weight = np.empty((form.outputs, form.inputs * bits // 8), np.uint8)
        scales, biases = np.empty((2, form.outputs, form.inputs // group_size * dtype.size), np.uint8)
        self._kernels.quantize(self._context, *form, source, weight, scales, biases)

        def typed(data: NDArray[np.uint8], dtype: mx.Dtype) -> mx.array:
            array = mx.array(data.reshape(*matrix.weight.shape[:-1], -1)).view(dtype)
            mx.eval(array)
            return array

        return Matrix(
            typed(weight, mx.uint32),
            typed(scales, dtype),
            typed(biases, dtype),
            bits,
            group_size,
            matrix.bias,
        )

    def pack(self, parts: Sequence[Matrix]) -> CpuLinear:
        packed, outputs = [], 0
        for _, run in itertools.groupby(parts, key=_joinable):
            packed.append(self._pack_run(list(run), outputs))
            outputs += packed[-1].format.outputs
        padding_bytes = sum(map(self._padding_bytes, packed))
        self.padding_bytes += padding_bytes
        held_bytes = sum(
            part.packed.nbytes + (0 if part.bias is None else part.bias.nbytes) for part in packed
        )
        order = None if parts[0].input_order is None else np.array(parts[0].input_order, np.int32)
        layer = CpuLinear(tuple(packed), outputs, held_bytes - padding_bytes, order)
        if adapter := joined_adapter(parts):
            down, up = (self.pack([each]) for each in adapter)
            return replace(layer, nbytes=layer.nbytes + down.nbytes + up.nbytes, adapter=(down, up))
        return layer

    def _padding_bytes(self, part: Part) -> int:
        output_bytes = self._kernels.packed_bytes(self._context, *part.format._replace(outputs=_WIDEST_PANEL))
        used_bytes = part.format.outputs * output_bytes // _WIDEST_PANEL
        return int(part.packed.nbytes - math.prod(part.packed.shape[:-1]) * used_bytes)

    def _pack_run(self, run: list[Matrix], first_output: int) -> Part:
        inputs, bits, group_size, mode, dtype, has_bias = _joinable(run[0])
        outputs = sum(matrix.outputs for matrix in run)
        coding = "centred" if all(map(_is_centred, run)) else mode
        scale_type = float_type(dtype) if mode == "affine" else 0
        if run[0].is_blocks:
            self._kernels.set_codebook(self._context, type_id(mode), codebook(mode))
            number = _FIRST_GGUF_CODING + type_id(mode)
        else:
            number = _CODINGS.index(coding)
        form = Format(outputs, inputs, bits, group_size, scale_type, number)
        sources = [[_bytes(matrix.weight) for matrix in run]]
        if run[0].scales is not None:
            names = ("scales", "biases") if coding == "affine" else ("scales",)
            sources += [[_bytes(getattr(m, name).astype(dtype)) for m in run] for name in names]
        experts, matrix_bytes = run[0].weight.shape[:-2], self._kernels.packed_bytes(self._context, *form)
        packed = self._arena.take(math.prod(experts) * matrix_bytes).reshape(*experts, matrix_bytes)
        # An expert at a time, so that joining the parts never copies a whole stack.
        for expert in np.ndindex(*experts):
            joined = [_stack([part[expert] for part in source]) for source in sources]
            self._kernels.pack(self._context, *form, packed[expert], *joined)
        biases = [as_floats(matrix.bias) for matrix in run if matrix.bias is not None]
        return Part(form, packed, np.concatenate(biases, axis=-1) if has_bias else None, first_output)


def as_floats(vector: mx.array) -> Floats:
    return np.array(vector.astype(mx.float32), order="C")


def float_type(dtype: mx.Dtype) -> int:
    if dtype not in _FLOAT_TYPES:
        raise UserError(f"the CPU kernels cannot use {dtype}; convert it to float32, float16 or bfloat16")
    return _FLOAT_TYPES.index(dtype)


def _joinable(matrix: Matrix) -> tuple[int, int, int, str, mx.Dtype, bool]:
    """What neighbouring matrices must share to be packed as one."""
    dtype = (matrix.weight if matrix.scales is None else matrix.scales).dtype
    if matrix.biases is not None and matrix.biases.dtype != dtype:
        dtype = mx.float32
    return matrix.inputs, matrix.bits, matrix.group_size, matrix.mode, dtype, matrix.bias is not None


def _is_centred(matrix: Matrix) -> bool:
    if matrix.scales is None or matrix.biases is None or matrix.scales.shape != matrix.biases.shape:
        return False
    scales, biases = matrix.scales.reshape(-1), matrix.biases.reshape(-1)
    # A piece at a time: most matrices fail at the first, and none is ever held in float32.
    for first in range(0, scales.size, _COMPARED_GROUPS):
        scale, bias = (
            np.asarray(a[first : first + _COMPARED_GROUPS].astype(mx.float32)) for a in (scales, biases)
        )
        if not np.array_equal(scale * -(2 ** (matrix.bits - 1)), bias):
            return False
    return True


def _bytes(array: mx.array) -> NDArray[np.uint8]:
    """NumPy has no bfloat16. Copies only an array that is not contiguous."""
    return np.ascontiguousarray(array.view(mx.uint8))


def _stack(arrays: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
