"""Reads a safetensors checkpoint one module at a time."""

from pathlib import Path
from typing import cast

import mlx.core as mx

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix

FLOAT_TYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)


class SafetensorsReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._origin = checkpoint.path
        self._table = checkpoint.tensors
        self._files: dict[Path, dict[str, mx.array]] = {}
        self.unread = set(self._table)
        self.read_bytes = 0

    def floats(self, name: str, *shape: int) -> mx.array:
        array = self._read(name)
        if self._table[name].dtype not in FLOAT_TYPES:
            raise UserError(
                f"{self._origin}: {name} is of type {self._table[name].dtype}, which is not supported. "
                "Use bfloat16, float16, float32 or MLX's affine quantisation."
            )
        if array.shape != shape:
            raise self._wrong_shape(name, shape)
        return array

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        name = f"{module}.weight"
        if f"{module}.scales" not in self._table:
            return Matrix(self.floats(name, outputs, inputs))
        # Width and group size follow from the shapes, so mixed-precision checkpoints need no more.
        weight, groups = self._read(name), (self._table[f"{module}.scales"].shape or (0,))[-1]
        bits = next((b for b in _AFFINE_BITS if weight.shape == (outputs, inputs * b / 32)), None)
        group_size = next((size for size in _GROUP_SIZES if size * groups == inputs), None)
        if weight.dtype != mx.uint32 or bits is None or group_size is None:
            raise self._wrong_shape(name, (outputs, inputs))
        scales, biases = (self.floats(f"{module}.{part}", outputs, groups) for part in ("scales", "biases"))
        return Matrix(weight, scales, biases, bits, group_size)

    def _read(self, name: str) -> mx.array:
        if name not in self._table:
            raise UserError(
                f"{self._origin}: the tensor {name} is missing. Check that config.json belongs to these "
                "weights, or download the model again."
            )
        entry = self._table[name]
        try:
            if entry.path not in self._files:
                self._files[entry.path] = cast("dict[str, mx.array]", mx.load(entry.path, "safetensors"))
            # mx.load is lazy. Popping leaves the caller the only holder, so the bytes go once converted.
            array = self._files[entry.path].pop(name)
            mx.eval(array)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"Cannot read {entry.path}: {error} Download it again.") from None
        self.unread.discard(name)
        self.read_bytes += entry.size_bytes
        return array

    def _wrong_shape(self, name: str, wanted: tuple[int, ...]) -> UserError:
        return UserError(
            f"{self._origin}: {name} has the shape {list(self._table[name].shape)}, where the config calls "
            f"for {list(wanted)}. Check that config.json belongs to these weights."
        )
