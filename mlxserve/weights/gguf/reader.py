"""Reads a GGUF checkpoint one module at a time."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.gguf.names import FUSED_EXPERTS, gguf_name
from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size
from mlxserve.ops.base import Matrix, Ops
from mlxserve.weights.cuts import WHOLE, Cut, with_inputs
from mlxserve.weights.gguf.bits import Floats
from mlxserve.weights.gguf.convert import TARGETS, read_affine, read_blocks, read_floats, read_mxfp4
from mlxserve.weights.gguf.rows import TensorRows
from mlxserve.weights.matrices import rearranged
from mlxserve.weights.reader import FLOAT_TYPES

_ROTATED = (".attn_q.", ".attn_k.")
_HALVES = (".ffn_gate_exps.", ".ffn_up_exps.")
_REMEDY = "The file was converted wrongly or is damaged; download it again, or choose another."


class GgufFiles:
    """Reads tensors by their names in the file, and converts those blocks that the ops do not read."""

    def __init__(self, origin: Path, table: Mapping[str, TensorEntry], ops: Ops) -> None:
        self._origin, self._table, self._ops = origin, table, ops
        self._name: Callable[[str], str] = str
        self._converted_bytes: Counter[str] = Counter()
        self._loaded_bytes: Counter[str] = Counter()
        self._kept_kinds: set[str] = set()
        self.unread = set(table)
        self.read_bytes = 0

    def floats(self, name: str, *shape: int) -> mx.array:
        rows = self._rows(self._name(name), shape)
        if rows.entry.dtype not in FLOAT_TYPES:
            raise UserError(
                f"{self._origin}: {rows.name} is of type {rows.entry.dtype}, where norms and biases must be "
                f"floats. {_REMEDY}"
            )
        return self._matrix(rows).weight.reshape(shape)

    def matrix(self, module: str, outputs: int, inputs: int, cut: Cut = WHOLE) -> Matrix:
        name = self._name(f"{module}.weight")
        # llama.cpp's quantiser writes a single row as a vector.
        if outputs == 1 and name in self._table and self._table[name].shape == (inputs,):
            return Matrix(self.floats(f"{module}.weight", inputs)[None])
        return self._part(self._rows(name, (outputs, inputs)), 1, outputs, cut)

    def conversions(self) -> list[str]:
        lines = [f"{', '.join(sorted(self._kept_kinds))} as in the file"] if self._kept_kinds else []
        for kind, loaded_bytes in self._loaded_bytes.most_common():
            target = TARGETS[kind]
            how = "repacked as" if target.exact else "requantised to"
            sizes = f"{format_size(self._converted_bytes[kind])} -> {format_size(loaded_bytes)}"
            lines.append(f"{kind} {how} {target.bits}-bit: {sizes}")
        return lines

    def _part(self, rows: TensorRows, count: int, outputs: int, cut: Cut) -> Matrix:
        if cut == WHOLE:
            return self._matrix(rows)
        experts, kept, columns = cut.ranges((count, outputs, rows.width))
        indices = rows.indices.reshape(count, outputs)[np.ix_(experts, kept)].ravel()
        covering = replace(rows, indices=indices).covering(columns)
        self.read_bytes += len(rows) * rows.row_bytes - len(covering) * covering.row_bytes
        first = columns.start - covering.first_column
        matrix = self._matrix(covering, may_keep_blocks=covering.width == len(columns))
        return with_inputs(matrix, range(first, first + len(columns)))

    def _matrix(self, rows: TensorRows, may_keep_blocks: bool = True) -> Matrix:
        kind = rows.entry.dtype
        if kind in FLOAT_TYPES:
            matrix = Matrix(read_floats(rows))
        elif kind == "MXFP4":
            matrix = read_mxfp4(rows)
            self._kept_kinds.add(kind)
        elif kind in self._ops.block_types and may_keep_blocks:
            matrix = read_blocks(rows)
            self._kept_kinds.add(kind)
        else:
            row_scales = self._row_scales(rows) if kind == "NVFP4" else None
            matrix = read_affine(rows, TARGETS[kind], self._ops, row_scales)
            self._loaded_bytes[kind] += matrix.nbytes
            self._converted_bytes[kind] += len(rows) * rows.row_bytes
        self.read_bytes += len(rows) * rows.row_bytes
        return matrix

    def _row_scales(self, rows: TensorRows) -> Floats | None:
        return None

    def _rows(self, name: str, shape: tuple[int, ...]) -> TensorRows:
        """A vector has a row for each element, so that a bias moves as its matrix's rows do."""
        width = shape[-1] if len(shape) > 1 else 1
        return TensorRows(name, self._entry(name, shape), np.arange(math.prod(shape) // width), width)

    def _entry(self, name: str, shape: tuple[int, ...]) -> TensorEntry:
        if name not in self._table:
            raise UserError(f"{self._origin}: the tensor {name} is missing. {_REMEDY}")
        entry = self._table[name]
        if entry.shape != shape:
            raise UserError(
                f"{self._origin}: {name} has the shape {list(entry.shape)}, where the file's metadata calls "
                f"for {list(shape)}. {_REMEDY}"
            )
        self.unread.discard(name)
        return entry


class GgufReader(GgufFiles):
    """Finds each module of a decoder under GGUF's name for it."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops) -> None:
        super().__init__(checkpoint.path, checkpoint.tensors, ops)
        self._config = checkpoint.config
        self._name = functools.partial(gguf_name, rules=checkpoint.config.tensor_rules)

    def has(self, name: str) -> bool:
        return self._name(name) in self._table

    def experts(
        self, module: str, count: int, outputs: int, inputs: int, cut: Cut = WHOLE
    ) -> Iterator[Matrix]:
        rows = self._expert_rows(self._name(f"{module}.weight"), count, outputs, inputs)
        held = len(cut.experts or range(count))
        matrix = self._part(rows, count, outputs, cut)
        yield rearranged(matrix, lambda array: array.reshape(held, -1, array.shape[-1]))

    def _row_scales(self, rows: TensorRows) -> Floats | None:
        """Returns what multiplies each row. NVFP4 has a scale for each matrix, apart from its blocks."""
        name = rows.name.removesuffix("weight") + "scale"
        # A family may name this tensor as one that the decoder applies itself.
        if name not in self._table or name.endswith(tuple(self._config.tensor_rules.gguf_names.values())):
            return None
        *experts, outputs, _ = rows.entry.shape
        scales = self._rows(name, (math.prod(experts),))
        if scales.entry.dtype != "F32":
            raise UserError(f"{self._origin}: {name} is of type {scales.entry.dtype}, not F32. {_REMEDY}")
        by_matrix: Floats = np.array(self._matrix(scales).weight)
        return by_matrix[rows.indices // outputs]

    def _expert_rows(self, name: str, count: int, outputs: int, inputs: int) -> TensorRows:
        for index, half in enumerate(_HALVES):
            fused = name.replace(half, f".{FUSED_EXPERTS}.")
            if name not in self._table and fused in self._table:
                entry = self._entry(fused, (count, 2 * outputs, inputs))
                indices = np.arange(count * 2 * outputs).reshape(count, 2, outputs)[:, index]
                return TensorRows(fused, entry, indices.ravel(), inputs)
        return self._rows(name, (count, outputs, inputs))

    def _rows(self, name: str, shape: tuple[int, ...]) -> TensorRows:
        rows = super()._rows(name, shape)
        attention = self._config.attention_of(name) if any(part in name for part in _ROTATED) else None
        if attention and self._config.tensor_rules.gguf_interleaves_rope:
            pairs = rows.indices.reshape(-1, attention.head_size // 2, 2)
            return replace(rows, indices=pairs.swapaxes(1, 2).ravel())
        return rows
