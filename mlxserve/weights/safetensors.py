"""Reads a safetensors checkpoint one module at a time."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.quantization import AFFINE_BITS, AFFINE_GROUP_SIZES, FP4_FORMATS
from mlxserve.core.errors import UserError
from mlxserve.core.units import ceil_div, format_size
from mlxserve.ops.base import Matrix, Ops
from mlxserve.sizing.weight_sizes import FP8_LOADED_BITS, group_size_for
from mlxserve.weights.cuts import WHOLE, Cut, read_cut
from mlxserve.weights.matrices import concatenate, rearranged
from mlxserve.weights.reader import FLOAT_TYPES

# Decoded floats are four times the size of their codes, so a large matrix is converted in bands.
_BAND_ELEMENTS = 2**22

_MATRIX_PARTS = ("weight", "scales", "biases", "weight_scale_inv")
# The tensors that hold gate and up together, and down, in transformers' layout and in Granite's.
_FUSED_EXPERTS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


def scales_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def to_affine(
    codes: mx.array,
    scales: mx.array,
    block: tuple[int, int],
    bits: int,
    ops: Ops,
    origin: tuple[int, int] = (0, 0),
) -> Matrix:
    """Affine rather than MLX's own FP8 mode, whose power-of-two scales would add far more error.

    `codes` may be a part of the matrix that `scales` covers, from the row and column `origin` on.
    """
    outputs, inputs = codes.shape
    band_rows = max(_BAND_ELEMENTS // inputs, 1)
    row_blocks, column_blocks = (
        mx.array((origin[0] + np.arange(outputs)) // block[0]),
        mx.array((origin[1] + np.arange(inputs)) // block[1]),
    )
    scales = scales.astype(mx.float32)[:, column_blocks]
    group_size = group_size_for(inputs)
    bands = []
    for first_row in range(0, outputs, band_rows):
        rows = slice(first_row, first_row + band_rows)
        band = mx.from_fp8(codes[rows], mx.float32) * scales[row_blocks[rows]]
        # Quantising in the type that the scales will have lets the codes allow for their rounding.
        matrix = Matrix(band.astype(ops.kv_dtype))
        bands.append(ops.quantize(matrix, bits, group_size) if group_size else matrix)
    return concatenate(bands)


def decoder_prefix(checkpoint: Checkpoint) -> str:
    """A model that also sees has its decoder a level down, in transformers' ways or in MLX's."""
    nested = ("model.language_model.", "model.text_model.", "language_model.model.", "language_model.")
    return next((prefix for prefix in nested if f"{prefix}norm.weight" in checkpoint.tensors), "model.")


class SafetensorsFiles:
    """Reads tensors by their names in the files, and checks their types and shapes."""

    def __init__(
        self,
        origin: Path,
        table: Mapping[str, TensorEntry],
        ops: Ops,
        fp8_block: tuple[int, int] | None = None,
        stored_names: Mapping[str, str] | None = None,
    ) -> None:
        """`stored_names` gives the files' name for each tensor, if the table has others."""
        self._stored_names = stored_names or {}
        self._origin, self._table, self._ops, self._fp8_block = origin, table, ops, fp8_block
        self._files: dict[Path, dict[str, mx.array]] = {}
        self._fp8_bytes = self._affine_bytes = 0
        self.unread = set(table)
        self.read_bytes = 0

    def floats(self, name: str, *shape: int) -> mx.array:
        return self._floats(name, *shape)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self._matrix(module, WHOLE, outputs, inputs)

    def conversions(self) -> list[str]:
        if not self._fp8_bytes:
            return []
        sizes = f"{format_size(self._fp8_bytes)} -> {format_size(self._affine_bytes)}"
        return [f"FP8 requantised to {FP8_LOADED_BITS}-bit: {sizes}"]

    def _matrix(self, module: str, cut: Cut, *shape: int) -> Matrix:
        if self._fp8_block and f"{module}.weight_scale_inv" in self._table:
            return self._fp8(module, cut, shape, self._fp8_block)
        if scales := self._table.get(f"{module}.scales"):
            return self._fp4(module, cut, shape) if scales.dtype == "U8" else self._affine(module, cut, shape)
        return Matrix(self._floats(f"{module}.weight", *shape, cut=cut))

    def _affine(self, module: str, cut: Cut, shape: tuple[int, ...]) -> Matrix:
        # Width and group size follow from the shapes, so mixed-precision checkpoints need no more.
        *rows, inputs = shape
        entry, groups = self._entry(f"{module}.weight"), (self._table[f"{module}.scales"].shape or (0,))[-1]
        bits = next((b for b in AFFINE_BITS if entry.shape == (*rows, inputs * b / 32)), None)
        group_size = next((size for size in AFFINE_GROUP_SIZES if size * groups == inputs), None)
        if entry.dtype != "U32" or bits is None or group_size is None:
            raise self._wrong_shape(f"{module}.weight", shape)
        of_words, of_groups = cut.packed(bits, group_size)
        scales, biases = (
            self._floats(f"{module}.{part}", *rows, groups, cut=of_groups) for part in ("scales", "biases")
        )
        return Matrix(self._read(f"{module}.weight", of_words), scales, biases, bits, group_size)

    def _fp4(self, module: str, cut: Cut, shape: tuple[int, ...]) -> Matrix:
        """The two modes differ in their groups, so the shapes say which one this is."""
        *rows, inputs = shape
        entry, groups = self._entry(f"{module}.weight"), self._table[f"{module}.scales"].shape
        form = next(
            (each for each in FP4_FORMATS.values() if groups == (*rows, inputs / each.group_size)), None
        )
        if form is None or (entry.dtype, entry.shape) != ("U32", (*rows, inputs * form.bits / 32)):
            raise self._wrong_shape(f"{module}.weight", shape)
        of_words, of_groups = cut.packed(form.bits, form.group_size)
        words, scales = self._read(f"{module}.weight", of_words), self._read(f"{module}.scales", of_groups)
        return Matrix(words, scales, None, form.bits, form.group_size, mode=form.mode)

    def _fp8(self, module: str, cut: Cut, shape: tuple[int, ...], block: tuple[int, int]) -> Matrix:
        name = f"{module}.weight"
        if self._entry(name).dtype != "F8_E4M3" or len(shape) != 2:
            raise self._wrong_type(name)
        if self._table[name].shape != shape:
            raise self._wrong_shape(name, shape)
        scales = self._floats(f"{name}_scale_inv", *scales_shape(shape, block))
        codes, (rows, columns) = self._read(name, cut), cut.ranges(shape)
        matrix = to_affine(codes, scales, block, FP8_LOADED_BITS, self._ops, (rows.start, columns.start))
        self._fp8_bytes += codes.nbytes + scales.nbytes
        self._affine_bytes += matrix.nbytes
        return matrix

    def _floats(self, name: str, *shape: int, cut: Cut = WHOLE) -> mx.array:
        return self._typed(name, FLOAT_TYPES, shape, cut)

    def _bytes(self, name: str, *shape: int) -> mx.array:
        return self._typed(name, ("U8",), shape, WHOLE)

    def _typed(self, name: str, types: Container[str], shape: tuple[int, ...], cut: Cut) -> mx.array:
        if self._entry(name).dtype not in types:
            raise self._wrong_type(name)
        if self._table[name].shape != shape:
            raise self._wrong_shape(name, shape)
        return self._read(name, cut)

    def _entry(self, name: str) -> TensorEntry:
        if name not in self._table:
            raise UserError(
                f"{self._origin}: the tensor {name} is missing. Check that config.json belongs to these "
                "weights, or download the model again."
            )
        return self._table[name]

    def _count(self, name: str) -> None:
        if name in self.unread:
            self.unread.remove(name)
            self.read_bytes += self._table[name].size_bytes

    def _read(self, name: str, cut: Cut) -> mx.array:
        entry = self._entry(name)
        self._count(name)
        try:
            if cut != WHOLE:
                return read_cut(entry, cut)
            if entry.path not in self._files:
                self._files[entry.path] = cast("dict[str, mx.array]", mx.load(entry.path, "safetensors"))
            # mx.load is lazy. Popping leaves the caller the only holder, so the bytes go once converted.
            arrays, name = self._files[entry.path], self._stored_names.get(name, name)
            array = arrays.pop(name if name in arrays else name.removeprefix("model."))  # a bare decoder's
            mx.eval(array)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"Cannot read {entry.path}: {error} Download it again.") from None
        return array

    def _wrong_type(self, name: str) -> UserError:
        return UserError(
            f"{self._origin}: {name} is of type {self._table[name].dtype}, which is not supported there. "
            "Use bfloat16, float16, float32, block-scaled FP8, or MLX's affine or FP4 quantisation."
        )

    def _wrong_shape(self, name: str, wanted: tuple[int, ...]) -> UserError:
        return UserError(
            f"{self._origin}: {name} has the shape {list(self._table[name].shape)}, where the config calls "
            f"for {list(wanted)}. Check that config.json belongs to these weights."
        )


class SafetensorsReader(SafetensorsFiles):
    """Finds each module of a decoder in the files, however they nest it and store its experts."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops) -> None:
        super().__init__(checkpoint.path, checkpoint.tensors, ops, checkpoint.config.fp8_block)
        self._config = checkpoint.config
        self._decoder_prefix = decoder_prefix(checkpoint)
        self._up_halves: dict[str, mx.array] = {}

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._table

    def floats(self, name: str, *shape: int) -> mx.array:
        name = self._stored_name(name)
        if name.endswith("_proj.bias") and self._is_interleaved(name):
            return self._interleaved(name.removesuffix(".bias"), "_bias", self._floats, *shape)
        return self._floats(name, *shape)

    def matrix(self, module: str, outputs: int, inputs: int, cut: Cut = WHOLE) -> Matrix:
        return self._matrix(self._stored_name(module), cut, outputs, inputs)

    def experts(
        self, module: str, count: int, outputs: int, inputs: int, cut: Cut = WHOLE
    ) -> Iterator[Matrix]:
        module = self._stored_name(module)
        if f"{module}.weight" in self._table:
            yield self._matrix(module, cut, count, outputs, inputs)
            return
        if self._is_interleaved(module):
            yield self._interleaved_experts(module, count, outputs, inputs)
            return
        block, _, projection = module.partition(".switch_mlp.")
        for gate_up, down in _FUSED_EXPERTS:
            if f"{block}.{gate_up}" in self._table:
                name = f"{block}.{down if projection == 'down_proj' else gate_up}"
                yield Matrix(self._fused(name, projection, cut, count, outputs, inputs))
                return
        for expert in range(count):
            name = f"{block}.experts.{expert}.{projection}"
            if cut.experts and expert not in cut.experts:
                for part in {f"{name}.{part}" for part in _MATRIX_PARTS} & self.unread:
                    self._count(part)
                continue
            matrix = self._matrix(name, replace(cut, experts=None), outputs, inputs)
            yield rearranged(matrix, lambda array: mx.expand_dims(array, 0))

    def _stored_name(self, module: str) -> str:
        if module.startswith("model."):
            module = self._decoder_prefix + module.removeprefix("model.")
        elif self._decoder_prefix.startswith("language_model."):
            module = f"language_model.{module}"
        rename = self._config.tensor_rules.safetensors_name
        return rename(module, self._table) if rename else module

    def _fused(self, name: str, projection: str, cut: Cut, count: int, outputs: int, inputs: int) -> mx.array:
        if self._is_transposed(
            name, *((inputs, outputs) if projection == "down_proj" else (outputs, inputs))
        ):
            return self._transposed(name, projection, cut, count, outputs, inputs)
        if projection == "down_proj":
            return self._floats(name, count, outputs, inputs, cut=cut)
        if cut != WHOLE:
            rows, first = cut.outputs or range(outputs), outputs * (projection == "up_proj")
            half = replace(cut, outputs=range(first + rows.start, first + rows.stop))
            return self._floats(name, count, 2 * outputs, inputs, cut=half)
        if projection == "up_proj":
            return self._up_halves.pop(name)
        gate, self._up_halves[name] = mx.split(self._floats(name, count, 2 * outputs, inputs), 2, axis=1)
        return gate

    def _is_transposed(self, name: str, width: int, hidden: int) -> bool:
        """One of a layer's two stacks may be square, but never both."""
        if not self._config.tensor_rules.may_transpose_experts:
            return False
        gate_up, down = (
            self._entry(f"{name.rpartition('.')[0]}.{part}_proj") for part in ("gate_up", "down")
        )
        return (gate_up.shape[1:], down.shape[1:]) == ((hidden, 2 * width), (width, hidden))

    def _transposed(
        self, name: str, projection: str, cut: Cut, count: int, outputs: int, inputs: int
    ) -> mx.array:
        if projection == "up_proj":
            whole = self._up_halves.pop(name)
        else:
            whole = self._floats(name, count, inputs, outputs if projection == "down_proj" else 2 * outputs)
        if projection == "gate_proj":
            whole, self._up_halves[name] = mx.split(whole, 2, axis=2)
        kept = tuple(slice(each.start, each.stop) for each in cut.ranges((count, outputs, inputs)))
        return mx.contiguous(whole.swapaxes(1, 2)[kept])

    def _is_interleaved(self, name: str) -> bool:
        return self._config.tensor_rules.interleaves_experts and ".switch_mlp." in name

    def _interleaved_experts(self, module: str, count: int, outputs: int, inputs: int) -> Matrix:
        form = FP4_FORMATS["mxfp4"]
        if f"{module.partition('.switch_mlp.')[0]}.experts.down_proj_blocks" not in self._table:

            def transposed(name: str, count: int, outputs: int, inputs: int) -> mx.array:
                return self._floats(name, count, inputs, outputs).swapaxes(1, 2)

            return Matrix(self._interleaved(module, "", transposed, count, outputs, inputs))
        groups = (count, outputs, inputs // form.group_size)
        blocks = self._interleaved(module, "_blocks", self._bytes, *groups, form.group_size * form.bits // 8)
        scales = self._interleaved(module, "_scales", self._bytes, *groups)
        return Matrix(
            blocks.flatten(2).view(mx.uint32), scales, None, form.bits, form.group_size, mode=form.mode
        )

    def _interleaved(
        self, module: str, suffix: str, read: Callable[..., mx.array], count: int, outputs: int, *rest: int
    ) -> mx.array:
        """Return a projection's part of a tensor in which the rows of gates and ups alternate."""
        block, _, projection = module.partition(".switch_mlp.")
        if projection == "down_proj":
            return mx.contiguous(read(f"{block}.experts.down_proj{suffix}", count, outputs, *rest))
        name = f"{block}.experts.gate_up_proj{suffix}"
        if projection == "up_proj":
            return self._up_halves.pop(name)
        both = read(name, count, 2 * outputs, *rest)
        self._up_halves[name] = mx.contiguous(both[:, 1::2])
        return mx.contiguous(both[:, ::2])
