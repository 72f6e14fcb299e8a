"""Hands a vision tower its weights, in one layout whichever program has saved them."""

import math
from collections.abc import Callable

import mlx.core as mx

from mlxserve.checkpoint.vision.config import CHANNELS, TowerCheckpoint
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress
from mlxserve.ops.base import Linear, Matrix, Ops, Tensor
from mlxserve.weights.plain import PlainLoader
from mlxserve.weights.unfinished import require_written_norm

_PATCHES, _POSITIONS = "v.patch_embd", "v.position_embd"
_LIMITS = ("input_min", "input_max", "output_min", "output_max")


class TowerLoader(PlainLoader):
    """Gives a tower its `TowerParameters`. It never quantises, since towers are small and lose much by it."""

    def __init__(self, tower: TowerCheckpoint, ops: Ops, report: Callable[[Progress], None]) -> None:
        super().__init__(tower.path, tower.tensors or {}, ops, None, report, tower.stored_names)
        self._config = tower.config

    def vector(self, name: str, size: int) -> Tensor:
        values = self._files.floats(name, size)
        if name == "mm.soft_emb_norm.weight" and self._path.is_dir():  # centred, as Gemma 3's other norms
            values = values.astype(mx.float32) + 1
        if name.endswith(".weight"):
            require_written_norm(self._path, name, values)
        return self._vector(values)

    def patch_embedding(self) -> Linear:
        """Qwen's takes two frames of a video. An image stands for both, so their weights are added."""
        hidden, side = self._config.hidden_size, self._config.patch_pixels
        inputs, name = side * side * CHANNELS, f"{_PATCHES}.weight"
        if name not in self._tensors or len(self._tensors[name].shape) == 2:
            return self.linear(inputs, {_PATCHES: hidden})
        frames = []
        for weight in (
            self._whole(each, hidden * inputs) for each in (name, f"{name}.1") if each in self._tensors
        ):
            if weight.shape[-1] != CHANNELS:  # only MLX has the channels last
                weight = weight.reshape(hidden, CHANNELS, -1).swapaxes(1, 2)
            frames.append(weight.reshape(hidden, -1, inputs))
        total = mx.concatenate(frames, axis=1).astype(mx.float32).sum(axis=1)
        return self._loaded([self._with_bias(Matrix(total), _PATCHES)])

    def position_table(self) -> Linear:
        hidden, side = self._config.hidden_size, self._config.table_side
        if not self._config.has_sandwich_layers:
            return self.linear(hidden, {_POSITIONS: side * side})
        return self._loaded(
            [Matrix(self._files.floats(f"{_POSITIONS}.weight", 2, side, hidden).flatten(0, 1))]
        )

    def limits(self, module: str) -> tuple[float, ...]:
        names = [f"{module}.{part}" for part in _LIMITS]
        if not all(name in self._tensors for name in names):
            return ()
        return tuple(float(self._whole(name, 1).astype(mx.float32).sum()) for name in names)

    def _matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        # Gemma 3 multiplies by this one from the other side.
        if module == "mm.input_projection" and not self._config.has_sandwich_layers:
            return Matrix(mx.contiguous(self._files.floats(f"{module}.weight", inputs, outputs).T))
        return super()._matrix(module, outputs, inputs)

    def _whole(self, name: str, unit: int) -> mx.array:
        """Read a tensor in whatever shape it has, if that holds a whole number of `unit`s."""
        shape = self._tensors[name].shape
        if math.prod(shape) % unit:
            raise UserError(
                f"{self._path}: {name} has the shape {list(shape)}, which does not fit the tower's settings. "
                "Download the model again."
            )
        return self._files.floats(name, *shape)
