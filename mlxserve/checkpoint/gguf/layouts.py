"""Brings the tensor tables that different converters write to the one layout that the loader reads.

Ollama's converter and the options of llama.cpp's name, join and bundle the same weights in other ways.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.gguf.header import damaged

# Ollama keeps the vision tower, its projector and the multi-token prediction head in the model's file. An
# input scale is for kernels that round their inputs to four bits, which ours do not.
_UNUSED = re.compile(r"^(v|mm|mtp)\.|\.input_scale$")
_OLLAMA_STEP_BIAS = re.compile(r"blk\.\d+\.ssm_dt")
_FUSED_QKV = re.compile(r"(?P<layer>blk\.\d+)\.attn_qkv\.(?P<part>weight|bias)")


def standard_layout(tensors: Mapping[str, TensorEntry], kv_rows: int) -> dict[str, TensorEntry]:
    """Returns the language model's tensors, as llama.cpp's converter writes them by default.

    `kv_rows` is the height of a layer's key matrix, which says where a fused one divides.
    """
    table = {}
    for name, entry in tensors.items():
        if _UNUSED.search(name):
            continue
        fused = _FUSED_QKV.fullmatch(name)
        # A recurrent layer has a tensor of the same name, which stays whole.
        if fused and f"{fused['layer']}.ssm_conv1d.weight" not in tensors:
            for letter, part in zip("qkv", _split_qkv(name, entry, kv_rows), strict=True):
                table[f"{fused['layer']}.attn_{letter}.{fused['part']}"] = part
        elif _OLLAMA_STEP_BIAS.fullmatch(name):
            table[f"{name}.bias"] = entry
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
