"""Describes a model on disk, checked as far as its headers allow."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.errors import UserError


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """Says where a tensor lies in a file, and its type and shape."""

    path: Path
    dtype: str
    """As its format names it: BF16, U32, Q4_K and so on."""
    shape: tuple[int, ...]
    """Outermost axis first."""
    offset_bytes: int
    """From the start of the file."""
    size_bytes: int


def is_original_layout(tensors: Mapping[str, TensorEntry]) -> bool:
    """Tell whether a recurrent model's safetensors are as transformers saves them.

    Converting to MLX both turns the convolution and adds one to centred norms, so the first shows the second.
    """
    return any(name.endswith("conv1d.weight") and entry.shape[-1:] != (1,) for name, entry in tensors.items())


@dataclass(frozen=True)
class Checkpoint:
    """Holds all that the paged runner knows of a model before it reads any weight."""

    path: Path
    format: Literal["safetensors", "gguf"]
    config: ModelConfig
    tensors: Mapping[str, TensorEntry]
    """By their names in the files."""
    text: TextAssets

    def __post_init__(self) -> None:
        if self.text.vocab_size > self.config.vocab_size:
            raise UserError(
                f"{self.path}: the tokenizer has {self.text.vocab_size:,} tokens and the model only "
                f"{self.config.vocab_size:,}. Use the tokenizer that came with these weights."
            )
