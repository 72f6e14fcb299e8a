"""Describes the images that a model takes, which is all that the front process knows of its tower."""

from dataclasses import dataclass
from typing import Literal

from mlxserve.core.units import ceil_div


@dataclass(frozen=True)
class ImageFormat:
    """Says how an image is resized, and what stands for it in a prompt."""

    resizing: Literal["square", "tiles", "nearest size", "full size"]
    """It becomes one square, or a grid of squares and then one of the whole. Or else it keeps its shape, and
    stays as near to its own size as the limits allow, or takes all the tokens that it may.
    """
    token_pixels: int
    """A token stands for a square with sides of this length."""
    tile_tokens: int
    """The largest tile has this many."""
    resample: int
    """Pillow's number for the filter."""
    placeholder: str
    """What the model's chat template writes for an image."""
    token: str
    """Each position of a tile has this token."""
    before: str
    after: str
    """These stand around the tokens of the whole image."""
    least_tokens: int = 0
    square_pixels: int = 0
    longest_pixels: int = 0
    """If this is set, an image's longer side is first brought to this length."""
    before_square: str = ""
    """It has places for the square's `row` and `column`, which count from 1."""

    @property
    def most_tokens(self) -> int:
        """The tiles of one image have at most this many."""
        across = ceil_div(self.longest_pixels, self.square_pixels) if self.resizing == "tiles" else 1
        return self.tile_tokens * (across**2 + 1 if across > 1 else 1)
