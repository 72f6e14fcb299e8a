"""Opens a model for whichever runner serves it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.foreign.config import ForeignConfig, parse_any_config
from mlxserve.checkpoint.formats import open_checkpoint
from mlxserve.checkpoint.output_head import has_own_head
from mlxserve.checkpoint.overrides import read_model_config
from mlxserve.checkpoint.safetensors import read_tensor_table
from mlxserve.checkpoint.text_assets import TextAssets, read_text_assets
from mlxserve.core.errors import UserError


@dataclass(frozen=True)
class ForeignCheckpoint:
    path: Path
    config: ForeignConfig
    tensors: Mapping[str, TensorEntry]
    text: TextAssets


def read_foreign_config(path: Path, overrides: str | None = None) -> ForeignConfig | None:
    """None for a model of our own decoder, as every GGUF file is."""
    if not path.is_dir():
        return None
    config = parse_any_config(*read_model_config(path, overrides))
    return config if isinstance(config, ForeignConfig) else None


def open_model(path: Path, overrides: str | None = None) -> Checkpoint | ForeignCheckpoint:
    if (config := read_foreign_config(path, overrides)) is None:
        return open_checkpoint(path, overrides)
    tensors = read_tensor_table(path)
    config = config.untied() if has_own_head(tensors) else config
    return ForeignCheckpoint(path, config, tensors, read_text_assets(path, overrides))


def open_draft(path: Path) -> Checkpoint:
    if config := read_foreign_config(path):
        raise needs_own_decoder("--draft-model", config)
    return open_checkpoint(path)


def needs_own_decoder(feature: str, config: ForeignConfig, remedy: str = "Leave the flag out.") -> UserError:
    return UserError(
        f"{feature} is not possible: {config.origin} has {config.reason}, which only the compat runner "
        f"serves. {remedy}"
    )
