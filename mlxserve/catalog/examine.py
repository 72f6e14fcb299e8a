"""Reads what a model's headers say about it. That is quick, as it builds no tokenizer and reads no weight."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gguf import LlamaFileType

from mlxserve.catalog.local import LocalModel
from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.encoder import EncoderConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.safetensors import read_tensor_table
from mlxserve.core.errors import UserError
from mlxserve.sizing.preflight import gguf_headers, read_any_config

_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


@dataclass(frozen=True)
class Findings:
    quantization: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class ModelHeaders:
    """Holds what the headers of a model that can run say."""

    config: ModelConfig | CompatConfig | EncoderConfig
    tensors: Mapping[str, TensorEntry]
    quantization: str | None
    gguf_fields: Fields | None = None
    packed_bits: int = 32
    """The usual width of the codes in MLX's 32-bit words."""


def examine(model: LocalModel) -> Findings:
    try:
        with explained(model.path):
            if model.problem and model.format == "safetensors":
                # Finishing the download is no remedy for an architecture that we lack.
                read_any_config(model.path)
            if model.problem:
                return Findings(problem=model.problem)
            return Findings(read_model_headers(model.path).quantization)
    except UserError as error:
        return Findings(problem=str(error))


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns any error into a UserError. Whatever one model's files do, the others are still listed."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} cannot be read ({type(error).__name__}). Download it again.") from None


def read_model_headers(path: Path, overrides: str | None = None) -> ModelHeaders:
    if not path.is_dir():
        headers = read_parts(path)
        (config, tensors), fields = gguf_headers(headers, overrides), headers[0].fields
        kind = _FILE_TYPES.get(fields.get("general.file_type")) or _main_type(tensors.values())
        return ModelHeaders(config, tensors, kind, fields)
    values, any_config, table = (
        read_json(path / "config.json"),
        read_any_config(path, overrides),
        read_tensor_table(path),
    )
    if bits := (values.get("quantization") or {}).get("bits"):
        return ModelHeaders(any_config, table, f"{bits}-bit", packed_bits=bits)
    method = (values.get("quantization_config") or {}).get("quant_method")
    return ModelHeaders(any_config, table, method.upper() if method else _main_type(table.values()))


def _main_type(tensors: Iterable[TensorEntry]) -> str | None:
    bytes_by_type: Counter[str] = Counter()
    for tensor in tensors:
        bytes_by_type[tensor.dtype] += tensor.size_bytes
    return max(bytes_by_type, key=bytes_by_type.__getitem__, default=None)
