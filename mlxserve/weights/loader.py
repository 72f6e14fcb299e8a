"""Hands a model its weights: read, quantise if asked, and lay out for the ops, one module at a time."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.adapter import Adapter
from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.gguf.loaded_formats import LOADED_FORMATS
from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES, DeltaShape
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress
from mlxserve.ops.base import DeltaWeights, Linear, Matrix, Ops, Tensor
from mlxserve.sizing.weight_sizes import group_size_for, quantised_twice
from mlxserve.weights.adapter import AdapterReader
from mlxserve.weights.gguf.reader import GgufReader
from mlxserve.weights.layout import LayoutReader
from mlxserve.weights.matrices import concatenate
from mlxserve.weights.reader import FLOAT_TYPES, Reader
from mlxserve.weights.safetensors import SafetensorsReader, decoder_prefix
from mlxserve.weights.shard_reader import FileReader, ShardReader
from mlxserve.weights.unfinished import require_written_ends, require_written_norm

logger = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Checkpoint, Ops], FileReader]] = {
    "safetensors": SafetensorsReader,
    "gguf": GgufReader,
}


def stored_dtype(checkpoint: Checkpoint) -> mx.Dtype:
    """Return the float type that a checkpoint was saved in. Norms have it even when the rest is quantised.

    A GGUF file does not say, and gets bfloat16, which cannot overflow.
    """
    norm = checkpoint.tensors.get(f"{decoder_prefix(checkpoint)}norm.weight")
    return FLOAT_TYPES.get(norm.dtype, mx.bfloat16) if norm else mx.bfloat16


def fp4_mode(checkpoint: Checkpoint) -> str:
    """Return the mode of a checkpoint's FP4 weights, or nothing if it has none."""
    scheme = checkpoint.config.scheme
    stored = (LOADED_FORMATS.get(entry.dtype) for entry in checkpoint.tensors.values())
    return next(
        (
            each.mode
            for each in (*(scheme.formats if scheme else ()), *stored)
            if each and each.mode != "affine"
        ),
        "",
    )


def _release_last_module() -> None:
    """MLX keeps freed arrays for reuse, and the next module seldom has their size."""
    mx.clear_cache()


class Loader:
    """Gives a model its `Parameters` from a checkpoint, and counts their bytes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        quantize_bits: int | None,
        report: Callable[[Progress], None],
        adapter: Adapter | None = None,
    ) -> None:
        require_written_ends(checkpoint)
        self._checkpoint = checkpoint
        self._ops = ops
        self._quantize_bits = quantize_bits
        self._report = report
        files = _READERS[checkpoint.format](checkpoint, ops)
        config = checkpoint.config
        share: Reader = ShardReader(config, config.shard, files) if config.shard else files
        if adapter:
            share = AdapterReader(adapter, config, share, ops, will_quantize=quantize_bits is not None)
        self._reader: Reader = LayoutReader(checkpoint, share, ops)
        self._total_bytes = sum(
            entry.size_bytes
            for name, entry in checkpoint.tensors.items()
            if not checkpoint.config.is_unused(name)
        )
        self._left_unquantised = 0
        self.loaded_bytes = 0

    def vector(self, name: str, size: int) -> Tensor:
        norm = self._reader.floats(f"{name}.weight", size)
        require_written_norm(self._checkpoint.path, name, norm)
        vector = self._ops.load_vector(norm)
        self.loaded_bytes += vector.nbytes
        return vector

    def floats(self, name: str, size: int) -> NDArray[np.float32]:
        self.loaded_bytes += size * FLOAT32_BYTES
        return np.array(self._reader.floats(name, size).astype(mx.float32))

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        _release_last_module()
        parts = [
            self._with_bias(self._quantized(self._reader.matrix(module, size, inputs)), module, bias)
            for module, size in outputs.items()
        ]
        return self._counted(self._ops.load_linear(parts))

    def router(self, name: str, inputs: int, experts: int, bias: bool = False) -> Linear:
        matrix = self._with_bias(self._reader.matrix(name, experts, inputs), name, bias)
        return self._counted(self._ops.load_linear([matrix]))

    def experts(self, count: int, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        _release_last_module()
        parts = [
            self._with_bias(
                concatenate(list(map(self._quantized, self._reader.experts(module, count, size, inputs)))),
                module,
                bias,
            )
            for module, size in outputs.items()
        ]
        return self._counted(self._ops.load_experts(parts))

    def delta(self, name: str, shape: DeltaShape, eps: float) -> DeltaWeights:
        def read(part: str, *sizes: int) -> Tensor:
            floats = mx.contiguous(self._reader.floats(f"{name}.{part}", *sizes).astype(mx.float32))
            mx.eval(floats)
            self.loaded_bytes += floats.nbytes
            return self._ops.xp.array(floats)

        return DeltaWeights(
            shape,
            convolution=read("conv1d.weight", shape.taps, shape.channels),
            log_decay=read("log_decay", shape.value_heads),
            step_bias=read("dt_bias", shape.value_heads),
            norm=read("norm.weight", shape.value_size),
            eps=eps,
        )

    def finish(self) -> list[str]:
        """Returns what was converted."""
        # A tensor that nothing asked for stands for a feature that we would silently leave out.
        unused = sorted(name for name in self._reader.unread if not self._checkpoint.config.is_unused(name))
        if unused:
            raise UserError(
                f"{self._checkpoint.path}: the config has no place for {len(unused)} of the tensors, such "
                f"as {unused[0]}. Check that the config belongs to these weights, or choose another model."
            )
        if self._left_unquantised:
            logger.warning(
                "%d matrices stay unquantised: their width is not a multiple of 32.", self._left_unquantised
            )
        _release_last_module()
        return self._reader.conversions()

    def _with_bias(self, matrix: Matrix, module: str, has_bias: bool) -> Matrix:
        return (
            replace(matrix, bias=self._reader.floats(f"{module}.bias", *matrix.weight.shape[:-1]))
            if has_bias
            else matrix
        )

    def _counted(self, linear: Linear) -> Linear:
        self.loaded_bytes += linear.nbytes
        self._report(Progress("Loading weights", self._reader.read_bytes, self._total_bytes))
        return linear

    def _quantized(self, matrix: Matrix) -> Matrix:
        if self._quantize_bits is None:
            return matrix
        if matrix.bits:
            raise quantised_twice(self._checkpoint.path)
        if group_size := group_size_for(matrix.inputs):
            return replace(
                self._ops.quantize(matrix, self._quantize_bits, group_size), adapter=matrix.adapter
            )
        self._left_unquantised += 1
        return matrix
