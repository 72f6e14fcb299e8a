"""Resizes an image and cuts it into tiles, to the same pixels as transformers' processors for Pillow."""

import hashlib
import math
import zlib

from PIL import Image

from mlxserve.checkpoint.vision.image_format import ImageFormat
from mlxserve.core.request import Tile
from mlxserve.core.units import ceil_div
from mlxserve.text import cancellation
from mlxserve.text.prompt.images import ImagePieces

# Two resized copies in Pillow's four bytes, and the tiles before and after they are compressed.
_BYTES_PER_PIXEL = 14
_SAMPLE_BYTES = 1 << 16


def image_pieces(image: Image.Image, form: ImageFormat) -> ImagePieces:
    cancellation.reserve(_BYTES_PER_PIXEL * form.most_tokens * form.token_pixels**2)
    pieces: list[str | Tile] = []
    size = (form.square_pixels, form.square_pixels)
    if form.longest_pixels:
        image = _resized(image, form.longest_pixels, 2, form)
    if form.resizing == "tiles":
        image = _as_squares(image, form)
        pieces = _squares(image, form) if image.size != size else []
    elif form.resizing != "square":
        tokens = (
            _nearest_size(*image.size, form)
            if form.resizing == "nearest size"
            else _full_size(*image.size, form)
        )
        columns, rows = (min(max(each, 1), form.tile_tokens) for each in tokens)
        # Rounding up may have passed the limit.
        while columns * rows > form.tile_tokens:
            columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
        size = (columns * form.token_pixels, rows * form.token_pixels)
    return [*pieces, form.before, _tile(image.resize(size, form.resample), form), form.after]


def _nearest_size(width: int, height: int, form: ImageFormat) -> tuple[int, int]:
    """Return the tokens across and down that keep an image's own size, as far as the limits allow."""
    side = form.token_pixels
    columns, rows = round(width / side), round(height / side)
    if columns * rows > form.tile_tokens:
        divisor = math.sqrt(width * height / (form.tile_tokens * side**2))
        return math.floor(width / divisor / side), math.floor(height / divisor / side)
    if columns * rows < form.least_tokens:
        factor = math.sqrt(form.least_tokens * side**2 / (width * height))
        return math.ceil(width * factor / side), math.ceil(height * factor / side)
    return columns, rows


def _full_size(width: int, height: int, form: ImageFormat) -> tuple[int, int]:
    side = form.token_pixels
    factor = math.sqrt(form.tile_tokens * side**2 / (width * height))
    return math.floor(width * factor / side), math.floor(height * factor / side)


def _as_squares(image: Image.Image, form: ImageFormat) -> Image.Image:
    """Stretch both sides to whole squares."""
    square = form.square_pixels
    return _resized(image, ceil_div(max(image.size), square) * square, square, form)


def _resized(image: Image.Image, longer: int, unit: int, form: ImageFormat) -> Image.Image:
    """Bring the longer side to this length, and round the other up to a multiple of `unit`."""
    ratio, is_wide = image.width / image.height, image.width >= image.height
    shorter = max(ceil_div(int(longer / ratio if is_wide else longer * ratio), unit), 1) * unit
    return image.resize((longer, shorter) if is_wide else (shorter, longer), form.resample)


def _squares(image: Image.Image, form: ImageFormat) -> list[str | Tile]:
    pieces: list[str | Tile] = []
    side = form.square_pixels
    for row in range(image.height // side):
        for column in range(image.width // side):
            cancellation.check()
            square = image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            pieces += form.before_square.format(row=row + 1, column=column + 1), _tile(square, form)
        pieces.append("\n")
    return [*pieces, "\n"]


def _tile(image: Image.Image, form: ImageFormat) -> Tile:
    columns, rows = (each // form.token_pixels for each in image.size)
    pixels = image.crop((0, 0, columns * form.token_pixels, rows * form.token_pixels)).tobytes()
    digest = hashlib.sha256(f"{rows}x{columns}".encode())
    digest.update(pixels)
    # Every turn sends a history's tiles to the engine. A screenshot shrinks tenfold, and a photo only slowly.
    sample = pixels[len(pixels) // 2 :][:_SAMPLE_BYTES]
    level = int(3 * len(zlib.compress(sample, 1)) < len(sample))
    return Tile(digest.digest(), rows, columns, zlib.compress(pixels, level))
