"""A folder of safetensors files, whose tensor tables are checked before any weight is read."""

import json
import math
from dataclasses import replace
from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.config import parse_config
from mlxserve.checkpoint.files import explain_impostor, read_json
from mlxserve.checkpoint.text_assets import read_text_assets
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 * MIB
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U32": 4, "F8_E4M3": 1}


def open_safetensors(folder: Path) -> Checkpoint:
    config = parse_config(read_json(folder / "config.json"), str(folder / "config.json"))
    tensors, text = read_tensor_table(folder), read_text_assets(folder)
    # Embedding models are saved as the decoder alone, whose tensors have shorter names.
    if is_bare := "embed_tokens.weight" in tensors:
        tensors = {
            name if name.startswith("lm_head.") else f"model.{name}": entry for name, entry in tensors.items()
        }
    # Their conversions to MLX have the usual names. In any other model a missing head is damage.
    embeds = is_bare or (folder / "modules.json").exists() or "embedding" in str(folder).lower()
    if embeds and not config.tie_word_embeddings and not any(name.startswith("lm_head.") for name in tensors):
        config, text = replace(config, tie_word_embeddings=True), replace(text, generates=False)
    return Checkpoint(folder, "safetensors", config, tensors, text)


def shard_names(folder: Path) -> list[str]:
    """The weight files that a folder should have."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise UserError(f"{folder / INDEX_FILE} does not map tensors to files beside it. Download it again.")
    return sorted(set(names))


def read_tensor_table(folder: Path) -> dict[str, TensorEntry]:
    table: dict[str, TensorEntry] = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.exists():
            pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pth"))
            remedy = "Convert the PyTorch files beside it to safetensors." if pickled else "Download it."
            raise UserError(f"{path} is missing. {remedy}")
        try:
            table |= _read_header(path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return table


def _read_header(path: Path) -> dict[str, TensorEntry]:
    damaged = UserError(f"{path} is not a safetensors file, or its header is damaged. Download it again.")
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
        if impostor := explain_impostor(head):
            raise UserError(f"{path} {impostor}")
        header_bytes = int.from_bytes(head[:_LENGTH_BYTES], "little")
        if header_bytes > min(_MAX_HEADER_BYTES, file_bytes):
            raise damaged
        file.seek(_LENGTH_BYTES)
        header = file.read(header_bytes)
    table, data_bytes = {}, 0
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            begin, end = map(int, entry["data_offsets"])
            dtype, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
            if dtype in _ELEMENT_BYTES and math.prod(shape) * _ELEMENT_BYTES[dtype] != end - begin:
                raise damaged
            table[name] = TensorEntry(path, dtype, shape, _LENGTH_BYTES + header_bytes + begin, end - begin)
            data_bytes = max(data_bytes, end)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise damaged from None
    if file_bytes < (expected_bytes := _LENGTH_BYTES + header_bytes + data_bytes):
        raise UserError(
            f"{path} is cut short: {file_bytes:,} of {expected_bytes:,} bytes. Download it again."
        )
    return table
