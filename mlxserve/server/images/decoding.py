"""Turns an image in a request into upright RGB pixels. It fetches no URL and opens no path."""

import base64
import io
import struct
import warnings

from PIL import ExifTags, Image

from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB, format_size
from mlxserve.server.workers import add_size
from mlxserve.text import cancellation

MAX_IMAGE_BYTES = 32 * MIB
MAX_IMAGE_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Pillow holds four bytes a pixel, and there are up to four copies while a transparent WebP is laid on white.
_BYTES_PER_PIXEL = 16
_FAULTS = (OSError, ValueError, SyntaxError, EOFError, struct.error)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Our own limit is the lower.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(source: str) -> Image.Image:
    """Return the first frame of a data: URL or of bare base64, or raise UserError with the cause.

    The memory for it stays reserved until the caller's `cancellation.scratch` block ends.
    """
    data = _file_of(source)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_many_pixels("far more") from None
    except _FAULTS:
        raise UserError("it is not a PNG, JPEG, WebP or GIF file. Convert it to one of those.") from None
    if (pixels := image.width * image.height) > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(f"{image.width:,} by {image.height:,}")
    add_size(pixels // 4)
    cancellation.reserve(_BYTES_PER_PIXEL * pixels)
    try:
        image.load()
        turn = _turn_upright(image)
        upright = _on_white(image)
        return upright if turn is None else upright.transpose(turn)
    except _FAULTS as error:
        raise UserError(f"the {image.format} file is damaged ({error!s:.100}). Save it again.") from None


def _file_of(source: str) -> bytes:
    text = source.partition(";base64,")[2] if source.startswith("data:") else source
    if (size_bytes := len(text) * 3 // 4) > MAX_IMAGE_BYTES:
        raise UserError(f"it has {format_size(size_bytes)}. Send at most {format_size(MAX_IMAGE_BYTES)}.")
    try:
        # The base64 command breaks its lines.
        if data := base64.b64decode("".join(text.split()), validate=True):
            return data
    except ValueError:
        pass
    raise UserError(
        "it is not valid base64. This server fetches no URL and opens no path, so send the file itself, as "
        "data:image/png;base64,..."
    )


def _too_many_pixels(size: str) -> UserError:
    return UserError(f"the most is {MAX_IMAGE_PIXELS:,} pixels, and it has {size}. Shrink it.")


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    """Only the orientation is read, since `exif_transpose` fails on any other tag that a camera mistyped."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (*_FAULTS, TypeError):
        return None


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # converting would clip its values, and not scale them
        clear = image.info.get("transparency")
        levels = [255 if value == clear else value // 257 for value in range(1 << 16)]
        return image.convert("I").point(levels, "L").convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
