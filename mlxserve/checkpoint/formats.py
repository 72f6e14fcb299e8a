"""Opens a checkpoint of either format."""

from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.safetensors import open_safetensors


def open_checkpoint(path: Path, overrides: str | None = None) -> Checkpoint:
    """A folder of safetensors files, or a GGUF file of any name: Ollama's have no extension."""
    if path.is_dir():
        return open_safetensors(path, overrides)
    # The gguf package brings NumPy, YAML and more, which a safetensors model need not wait for.
    from mlxserve.checkpoint.gguf.model import open_gguf

    return open_gguf(path, overrides)
