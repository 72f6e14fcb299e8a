"""Reads what a model's headers say about it. That is quick, as it builds no tokenizer and reads no weight."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gguf import LlamaFileType

from mlxserve.catalog.local import LocalModel
from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig, parse_any_config
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.gguf.model import describe_gguf
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.safetensors import read_tensor_table
from mlxserve.core.errors import UserError

_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


@dataclass(frozen=True)
class Findings:
    quantization: str | None = None
    problem: str | None = None


def examine(model: LocalModel) -> Findings:
    try:
        if model.problem and model.format == "safetensors":
            # Finishing the download is no remedy for an architecture that we lack.
            parse_any_config(read_json(model.path / "config.json"), str(model.path / "config.json"))
        if model.problem:
            return Findings(problem=model.problem)
        return Findings(_gguf_type(model.path) if model.format == "gguf" else _safetensors_type(model.path))
    except UserError as error:
        return Findings(problem=str(error))
    except Exception as error:  # whatever one model's files do, the others are still listed
        return Findings(problem=f"{model.path} cannot be read ({type(error).__name__}). Download it again.")


def _gguf_type(path: Path) -> str | None:
    headers = read_parts(path)
    _, tensors = describe_gguf(headers)
    return _FILE_TYPES.get(headers[0].fields.get("general.file_type")) or _main_type(tensors.values())


def _safetensors_type(folder: Path) -> str | None:
    values = read_json(folder / "config.json")
    config = parse_any_config(values, str(folder / "config.json"))
    tensors = read_tensor_table(folder)
    if bits := (values.get("quantization") or {}).get("bits"):
        return f"{bits}-bit"
    if isinstance(config, CompatConfig):
        method = (values.get("quantization_config") or {}).get("quant_method")
        return method.upper() if method else _main_type(tensors.values())
    return "FP8" if config.fp8_block else _main_type(tensors.values())


def _main_type(tensors: Iterable[TensorEntry]) -> str | None:
    bytes_by_type: Counter[str] = Counter()
    for tensor in tensors:
        bytes_by_type[tensor.dtype] += tensor.size_bytes
    return max(bytes_by_type, key=bytes_by_type.__getitem__, default=None)
