"""Reads what a model's config and headers say, and refuses what cannot run, without needing its weights.

`plan` and the download both go through here, so that they agree on what can run.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig, parse_any_config
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.encoder import EncoderConfig, read_encoder_config
from mlxserve.checkpoint.gguf.config import ROPE_DIVISORS
from mlxserve.checkpoint.gguf.encoder import is_encoder, open_gguf_encoder
from mlxserve.checkpoint.gguf.header import Header
from mlxserve.checkpoint.gguf.model import describe_gguf
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.mtp import is_sidecar
from mlxserve.checkpoint.output_head import has_own_head, with_own_head
from mlxserve.checkpoint.overrides import override_gguf, read_model_config
from mlxserve.checkpoint.safetensors import read_tensor_table, shard_names
from mlxserve.checkpoint.text.embedding import read_embedding
from mlxserve.core.errors import UserError
from mlxserve.sizing.compat_probe import Recipe, probe_in_child

AnyHeaders = tuple[ModelConfig | CompatConfig | EncoderConfig, Mapping[str, TensorEntry] | None]

# NVIDIA's older exports say only in this file that their weights are quantised.
_MODELOPT_FILE = "hf_quant_config.json"


def read_headers(path: Path, overrides: str | None = None) -> AnyHeaders:
    """Returns a model's config and its tensors, which are None for a folder that lacks some of its shards."""
    if not path.is_dir():
        return gguf_headers(read_parts(path), overrides)
    any_config = read_any_config(path, overrides)
    if not all((path / name).exists() for name in shard_names(path)):
        return any_config, None
    if not (path / "tokenizer.json").exists():
        raise UserError(f"{path / 'tokenizer.json'} is missing. Download it, or choose a model that has one.")
    tensors = read_tensor_table(path)
    if isinstance(any_config, ModelConfig):
        return with_own_head(any_config, tensors), tensors
    if isinstance(any_config, CompatConfig) and has_own_head(tensors):
        return any_config.untied(), tensors
    return any_config, tensors


def gguf_headers(
    headers: list[Header], overrides: str | None = None
) -> tuple[ModelConfig | EncoderConfig, Mapping[str, TensorEntry]]:
    if is_encoder(headers[0]):
        encoder = open_gguf_encoder(headers, overrides)
        return encoder.config, encoder.tensors
    config, tensors = describe_gguf(headers)
    tensors.pop(ROPE_DIVISORS, None)
    return override_gguf(config, overrides), tensors


def refuse_unrunnable(path: Path, name: str, files: Collection[str] = ()) -> None:
    """Raises UserError if this model could not run on any machine, however large.

    `path` is a folder with config.json, or the first part of a GGUF model whose headers are on disk. `name`
    is what errors call the model, and `files` are the names in its repository.
    """
    with _named(path if path.is_dir() else path.parent, name):
        if is_sidecar(path):  # whether it fits shows only beside its model
            return
        if not path.is_dir():
            gguf_headers(read_parts(path))
        elif isinstance(config := read_any_config(path, files=files), CompatConfig):
            # mlx-lm's classes check nothing beforehand, so only building one shows that it takes the config.
            probe_in_child(Recipe(config, (), "auto", quantize_bits=None, is_gpu=True, on_cpu_kernels=False))


def read_any_config(
    folder: Path, overrides: str | None = None, files: Collection[str] = ()
) -> ModelConfig | CompatConfig | EncoderConfig:
    """`files` are those of its repository, if the folder does not have them all."""
    if encoder := read_encoder_config(folder, overrides):
        return encoder
    has_modelopt_file = _MODELOPT_FILE in files or (folder / _MODELOPT_FILE).exists()
    values, origin = read_model_config(folder, overrides)
    if has_modelopt_file and not values.get("quantization") and not values.get("quantization_config"):
        values["quantization_config"] = {"quant_method": "modelopt"}
    config = parse_any_config(values, origin)
    if isinstance(config, ModelConfig):  # the compat runner gives no embeddings
        read_embedding(folder)
    return config


@contextmanager
def _named(folder: Path, name: str) -> Iterator[None]:
    """Puts the model's name in errors, in place of a temporary folder that means nothing to the user."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace(str(folder), name)) from None
