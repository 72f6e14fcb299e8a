"""Opens a folder of safetensors files, and checks its tensor tables before any weight is read."""

import json
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.config import is_output_head
from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.files import explain_impostor, read_json
from mlxserve.checkpoint.output_head import with_own_head
from mlxserve.checkpoint.overrides import read_model_config
from mlxserve.checkpoint.text.assets import read_text_assets
from mlxserve.checkpoint.text.embedding import MODULES_FILE, read_embedding
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_NUMBERED_SHARD = re.compile(
    r"(?P<stem>model[^/]*)-(?P<number>\d{1,6})-of-(?P<count>0*[1-9]\d{0,3})\.safetensors", re.A
)
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 * MIB
_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U32": 4, "U8": 1, "F8_E4M3": 1}


def open_safetensors(folder: Path, overrides: str | None = None) -> Checkpoint:
    config = parse_config(*read_model_config(folder, overrides))
    tensors, text = (
        read_tensor_table(folder),
        replace(read_text_assets(folder, overrides), embedding=read_embedding(folder)),
    )
    # Embedding models are saved as the decoder alone, whose tensors have shorter names.
    embeds = is_embedder(folder, tensors)
    if "embed_tokens.weight" in tensors:
        tensors = {
            name if name.startswith("lm_head.") else f"model.{name}": entry for name, entry in tensors.items()
        }
    # Their conversions to MLX have the usual names. In any other model a missing head is damage.
    if embeds and not config.tie_word_embeddings and not any(map(is_output_head, tensors)):
        config, text = replace(config, tie_word_embeddings=True), replace(text, generates=False)
    return Checkpoint(folder, "safetensors", with_own_head(config, tensors), tensors, text)


def is_embedder(folder: Path, tensors: Collection[str]) -> bool:
    """Tells whether a decoder was made to embed, going by its tensors, its files or its name."""
    is_bare = "embed_tokens.weight" in tensors
    return is_bare or (folder / MODULES_FILE).exists() or "embedding" in str(folder).lower()


def shard_names(folder: Path) -> list[str]:
    """Returns the weight files that a folder should have. Some may be missing."""
    try:
        files = {path.name for path in folder.iterdir() if os.path.exists(path)}
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from None
    return choose_shards(files, lambda: read_json(folder / INDEX_FILE), str(folder))


def has_shards(files: Collection[str]) -> bool:
    """Tells whether any of these files holds a model's weights, going by their names."""
    beside_index = (name for name in files if INDEX_FILE in files and "/" not in name)
    return (
        SINGLE_FILE in files
        or any(map(_NUMBERED_SHARD.fullmatch, files))
        or any(name.endswith(".safetensors") for name in beside_index)
    )


def choose_shards(
    files: Collection[str], read_index: Callable[[], Mapping[str, Any]], origin: str
) -> list[str]:
    """Returns the weight files of the folder or repository that holds `files`. Some may be missing.

    Converters often copy the original's index beside shards of their own, so an index counts only if one of
    its files is there. Otherwise the shards' own numbers say which belong together.
    """
    if SINGLE_FILE in files:
        return [SINGLE_FILE]
    indexed = _indexed_shards(read_index()) if INDEX_FILE in files else []
    if any(name in files for name in indexed):
        return indexed
    numbered = _numbered_sets(files)
    complete = [names for names in numbered if all(name in files for name in names)]
    if len(complete) > 1:
        raise UserError(
            f"{origin} has several sets of weights ({complete[0][0]} and {complete[1][0]}), and no index "
            "that names one. Use a copy with only one set."
        )
    if INDEX_FILE in files and not indexed and not numbered:
        raise UserError(f"{origin}/{INDEX_FILE} does not map tensors to files beside it. Download it again.")
    return next(iter(complete or numbered), indexed or [SINGLE_FILE])


def _indexed_shards(index: Mapping[str, Any]) -> list[str]:
    """Leaves out files in subfolders, as mlx-lm does. They hold extras such as a vision tower."""
    weight_map = index.get("weight_map")
    names = weight_map.values() if isinstance(weight_map, dict) else ()
    paths = map(PurePosixPath, {name for name in names if isinstance(name, str)})
    return sorted({path.name for path in paths if len(path.parts) == 1})


def _numbered_sets(files: Collection[str]) -> list[list[str]]:
    """Returns all the names of each set of which `files` has a shard."""
    numbers_by_set: dict[tuple[str, str], list[str]] = {}
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, sorted(files))):
        numbers_by_set.setdefault((match["stem"], match["count"]), []).append(match["number"])
    sets = []
    for (stem, count), numbers in numbers_by_set.items():
        # gpt-oss counts from 0, up to and including the count.
        first, digits = min(1, *map(int, numbers)), min(map(len, numbers))
        sets.append([f"{stem}-{n:0{digits}}-of-{count}.safetensors" for n in range(first, int(count) + 1)])
    return sets


def read_tensor_table(folder: Path) -> dict[str, TensorEntry]:
    table: dict[str, TensorEntry] = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.exists():
            pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pth"))
            remedy = "Convert the PyTorch files beside it to safetensors." if pickled else "Download it."
            raise UserError(f"{path} is missing. {remedy}")
        try:
            table |= read_header(path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return table


def read_header(path: Path) -> dict[str, TensorEntry]:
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
