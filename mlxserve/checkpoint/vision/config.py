"""Describes a vision tower, in terms that no model family owns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.layer_spec import SeesAhead
from mlxserve.checkpoint.vision.image_format import ImageFormat

CHANNELS = 3


@dataclass(frozen=True)
class TowerConfig:
    """Describes a tower, its projector, and what its images change in the decoder."""

    images: ImageFormat
    hidden_size: int
    width: int
    layers: int
    heads: int
    patch_pixels: int
    merge: int
    """A token is made of this many patches across, and as many down."""
    table_side: int
    """The table of positions has this many along each axis."""
    output_size: int
    projector: Literal["shuffle", "average", "mlp"]
    """A token's patches go side by side through a linear layer, are averaged first, or go through an MLP."""
    eps: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rope_theta: float = 0
    has_sandwich_layers: bool = False
    """Whether it is built as Gemma 4's is, and not as SigLIP."""
    joins_qkv: bool = False
    standardizes: bool = False
    deepstack_layers: tuple[int, ...] = ()
    """The output of each of these is also projected, and added after one of the decoder's first layers."""
    sees_ahead: SeesAhead = "never"
    mrope_sections: tuple[int, ...] = ()
    """With M-RoPE, so many of the decoder's pairs turn by time, by row and by column."""

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.merge**2

    @property
    def encoding_size(self) -> int:
        """An image's token has this many values."""
        return self.output_size * (1 + len(self.deepstack_layers))


@dataclass(frozen=True)
class TowerCheckpoint:
    """Holds all that is known of a tower before any weight is read."""

    path: Path
    config: TowerConfig
    tensors: Mapping[str, TensorEntry] | None
    """By llama.cpp's names. None if the weights are not on this disk."""
    stored_names: Mapping[str, str]
    """The name that each has in the files."""
