"""Hands an encoder its weights, by their names in the files. A vision tower's loader extends it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress
from mlxserve.ops.base import Linear, Matrix, Ops, Tensor
from mlxserve.sizing.weight_sizes import group_size_for
from mlxserve.weights.gguf.reader import GgufFiles
from mlxserve.weights.safetensors import SafetensorsFiles
from mlxserve.weights.unfinished import require_written_norm


class PlainLoader:
    """Gives a model its `PlainParameters` from a folder or a GGUF file, and counts their bytes."""

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, TensorEntry],
        ops: Ops,
        quantize_bits: int | None,
        report: Callable[[Progress], None],
        stored_names: Mapping[str, str] | None = None,
    ) -> None:
        self._path, self._tensors, self._ops = path, tensors, ops
        self._quantize_bits, self._report = quantize_bits, report
        self._files = (
            SafetensorsFiles(path, tensors, ops, stored_names=stored_names)
            if path.is_dir()
            else GgufFiles(path, tensors, ops)
        )
        self._total_bytes = sum(entry.size_bytes for entry in tensors.values())
        self.loaded_bytes = 0

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        return self._loaded([self._matrix(name, size, inputs) for name, size in outputs.items()])

    def _loaded(self, parts: Sequence[Matrix]) -> Linear:
        layer = self._ops.load_linear(parts)
        self.loaded_bytes += layer.nbytes
        self._report(Progress("Loading weights", self._files.read_bytes, self._total_bytes))
        return layer

    def layer_norm(self, name: str, size: int) -> tuple[Tensor, Tensor]:
        # The first BERTs still have TensorFlow's names.
        parts = ("gamma", "beta") if f"{name}.gamma" in self._tensors else ("weight", "bias")
        weight, bias = (self._files.floats(f"{name}.{part}", size) for part in parts)
        require_written_norm(self._path, name, weight)
        return self._vector(weight), self._vector(bias)

    def finish(self, is_unused: Callable[[str], bool]) -> list[str]:
        """Returns what was converted, or refuses a tensor that stands for a feature which we lack."""
        if unread := sorted(name for name in self._files.unread if not is_unused(name)):
            raise UserError(
                f"{self._path}: the config has no place for {len(unread)} of the tensors, such as "
                f"{unread[0]}. Check that the config belongs to these weights, or choose another model."
            )
        mx.clear_cache()
        return self._files.conversions()

    def _vector(self, values: mx.array) -> Tensor:
        vector = self._ops.load_vector(values)
        self.loaded_bytes += vector.nbytes
        return vector

    def _matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        matrix = self._files.matrix(module, outputs, inputs)
        # A table of two token types, or the row of a classifier, would save nothing and lose much.
        is_large = outputs > 2
        if self._quantize_bits and is_large and not matrix.bits and (group_size := group_size_for(inputs)):
            matrix = self._ops.quantize(matrix, self._quantize_bits, group_size)
        return self._with_bias(matrix, module)

    def _with_bias(self, matrix: Matrix, module: str) -> Matrix:
        if f"{module}.bias" not in self._tensors:
            return matrix
        return replace(matrix, bias=self._files.floats(f"{module}.bias", matrix.outputs))
