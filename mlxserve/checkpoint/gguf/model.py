"""Opens a model that is in one GGUF file, or split over several."""

from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.gguf.config import ROPE_DIVISORS, read_architecture, read_config
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.gguf.tensors import tensor_table
from mlxserve.checkpoint.gguf.text_assets import read_text_assets


def open_gguf(path: Path) -> Checkpoint:
    """`path` may be any part. The checkpoint's own path is the first."""
    headers = read_parts(path)
    first = headers[0]
    # First, because another quantisation is no remedy for an architecture that we lack.
    architecture = read_architecture(first.fields)
    tensors = tensor_table(headers)
    config = read_config(first.fields, architecture, tensors)
    tensors.pop(ROPE_DIVISORS, None)
    return Checkpoint(first.path, "gguf", config, tensors, read_text_assets(first))
