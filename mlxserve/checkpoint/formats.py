"""Opens a checkpoint of either format."""

from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.safetensors import open_safetensors


def open_checkpoint(path: Path) -> Checkpoint:
    return open_safetensors(path)
