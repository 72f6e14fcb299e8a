"""Checks the tensor tables of a model's parts against their files."""

import functools
import itertools
import math
from collections.abc import Iterable

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.gguf.header import Header, TensorRecord, damaged
from mlxserve.core.errors import UserError

_TYPES = {kind.value: kind for kind in GGMLQuantizationType}


def tensor_table(headers: Iterable[Header]) -> dict[str, TensorEntry]:
    table: dict[str, TensorEntry] = {}
    for header in headers:
        entries = [(record.name, _entry(header, record)) for record in header.tensors]
        _check_layout(header, entries)
        for name, entry in entries:
            if name in table:
                raise damaged(header.path, f"tensor {name} appears twice")
            table[name] = entry
    return table


@functools.cache
def _can_decode(kind: GGMLQuantizationType) -> bool:
    """The gguf package names more types than it decodes, and does not say which."""
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _entry(header: Header, record: TensorRecord) -> TensorEntry:
    kind = _TYPES.get(record.type_id)
    if kind is None or not _can_decode(kind):
        raise header.fields.unsupported(
            f"the type {f'number {record.type_id}' if kind is None else kind.name} of tensor {record.name}",
            "Use another quantisation, such as Q4_K_M or Q8_0.",
        )
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in record.shape or record.shape[-1] % block_weights:
        raise damaged(header.path, f"{kind.name} tensor {record.name} cannot have the shape {record.shape}")
    if record.offset_bytes % header.alignment_bytes:
        raise damaged(header.path, f"tensor {record.name} is not aligned to {header.alignment_bytes} bytes")
    offset_bytes = header.data_offset_bytes + record.offset_bytes
    size_bytes = math.prod(record.shape) // block_weights * block_bytes
    return TensorEntry(header.path, kind.name, record.shape, offset_bytes, size_bytes)


def _check_layout(header: Header, entries: list[tuple[str, TensorEntry]]) -> None:
    in_order = sorted(entries, key=lambda named: named[1].offset_bytes)
    for (name, entry), (next_name, following) in itertools.pairwise(in_order):
        if entry.offset_bytes + entry.size_bytes > following.offset_bytes:
            raise damaged(header.path, f"tensors {name} and {next_name} overlap")
    end_bytes = max((entry.offset_bytes + entry.size_bytes for _, entry in entries), default=0)
    if end_bytes > header.file_bytes:
        raise UserError(
            f"{header.path} is cut short: {header.file_bytes:,} of {end_bytes:,} bytes. Download it again."
        )
