"""A model on disk, checked as far as its headers allow."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlxserve.checkpoint.config import ModelConfig, parse_config
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.safetensors import TensorEntry, read_tensor_table
from mlxserve.checkpoint.text_assets import TextAssets, read_text_assets
from mlxserve.core.errors import UserError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: ModelConfig
    tensors: Mapping[str, TensorEntry]
    text: TextAssets


def open_checkpoint(path: Path) -> Checkpoint:
    config = parse_config(read_json(path / "config.json"), str(path / "config.json"))
    checkpoint = Checkpoint(path, config, read_tensor_table(path), read_text_assets(path))
    if checkpoint.text.vocab_size > config.vocab_size:
        raise UserError(
            f"{path}: the tokenizer has {checkpoint.text.vocab_size:,} tokens and the model only "
            f"{config.vocab_size:,}. Use the tokenizer that came with these weights."
        )
    return checkpoint
