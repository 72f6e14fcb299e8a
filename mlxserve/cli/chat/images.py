"""Reads the image files that go with a message, and finds those that were dragged into it."""

import base64
import mimetypes
import os
import re
import shlex
from pathlib import Path

from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB, format_size

_MOST_BYTES = 32 * MIB
# A terminal writes a dropped file's whole path, in quotes or with a backslash before each odd character.
# macOS puts a narrow space in a screenshot's name, so only ASCII spaces end a path.
_DROPPED = re.compile(r"""(?<![^ \t\n])(?:'[/~][^'\n]*'|"[/~][^"\\\n]*"|[/~](?:\\.|[^ \t\n\\'"])+)""")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")


def image_url(path: Path) -> str:
    """Return a file as a data: URL. The endpoint decides whether it is an image."""
    if not os.path.isfile(path):
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        if (size_bytes := path.stat().st_size) > _MOST_BYTES:
            raise UserError(f"{path} has {format_size(size_bytes)}. Shrink it to {format_size(_MOST_BYTES)}.")
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return (
        f"data:{mimetypes.guess_type(path.name)[0] or 'image/png'};base64,{base64.b64encode(data).decode()}"
    )


def dropped_images(message: str) -> tuple[str, list[Path]]:
    """Return a message without the paths of image files in it, and those files."""
    paths: list[Path] = []

    def taken(match: re.Match[str]) -> str:
        path = Path(os.path.expanduser(shlex.split(match[0])[0]))
        if path.suffix.lower() not in _SUFFIXES or not os.path.isfile(path):
            return match[0]
        paths.append(path)
        return ""

    text = _DROPPED.sub(taken, message)
    return text.strip() if paths else message, paths
