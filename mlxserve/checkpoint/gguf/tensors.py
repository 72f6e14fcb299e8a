"""Checks a model's tensor tables against their files, and brings them to the one layout that we read.

Ollama's converter and the options of llama.cpp's name, join and bundle the same weights in other ways.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.gguf.header import Header, TensorRecord, damaged
from mlxserve.core.errors import UserError

# Ollama keeps the towers for images and sound, their projector and the multi-token prediction head in the
# model's file. An input scale is for kernels that round their inputs to four bits, which ours do not.
_UNUSED = re.compile(r"^(v|a|mm|mtp|model\.vision_tower)\.|\.input_scale$")
_OLLAMA_ENDINGS = {
    ".ssm_dt": ".ssm_dt.bias",
    ".attn_out.weight": ".attn_output.weight",
    ".attn_out.bias": ".attn_output.bias",
    ".attn_sinks": ".attn_sinks.weight",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
}
_FUSED_QKV = re.compile(r"(?P<layer>blk\.\d+)\.attn_qkv\.(?P<part>weight|bias)")

_TYPES = {kind.value: kind for kind in GGMLQuantizationType}


def standard_layout(tensors: Mapping[str, TensorEntry], kv_rows: Callable[[], int]) -> dict[str, TensorEntry]:
    """Returns the language model's tensors, as llama.cpp's converter writes them by default.

    `kv_rows` gives the height of a layer's key matrix, which says where a fused one divides.
    """
    table = {}
    for name, entry in tensors.items():
        if _UNUSED.search(name):
            continue
        fused = _FUSED_QKV.fullmatch(name)
        # A recurrent layer has a tensor of the same name, which stays whole.
        if fused and f"{fused['layer']}.ssm_conv1d.weight" not in tensors:
            for letter, part in zip("qkv", _split_qkv(name, entry, kv_rows()), strict=True):
                table[f"{fused['layer']}.attn_{letter}.{fused['part']}"] = part
        elif ending := next(filter(name.endswith, _OLLAMA_ENDINGS), None):
            table[name.removesuffix(ending) + _OLLAMA_ENDINGS[ending]] = entry
        else:
            table[name] = entry
    return table


def _split_qkv(name: str, fused: TensorEntry, kv_rows: int) -> list[TensorEntry]:
    """Returns the queries, keys and values, whose rows follow each other in the file."""
    rows, *row_shape = fused.shape
    if (query_rows := rows - 2 * kv_rows) <= 0:
        raise damaged(fused.path, f"tensor {name} has {rows} rows, too few for queries, keys and values")
    row_bytes = fused.size_bytes // rows
    return [
        replace(
            fused,
            shape=(count, *row_shape),
            offset_bytes=fused.offset_bytes + first * row_bytes,
            size_bytes=count * row_bytes,
        )
        for first, count in ((0, query_rows), (query_rows, kv_rows), (query_rows + kv_rows, kv_rows))
    ]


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
