"""Replaces a file in one step, so that no reader and no crash finds half of it."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: Path, unfinished: Path | None = None, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` when the block ends. After an error, `path` is untouched.

    The bytes go to `unfinished` meanwhile, by default a hidden file beside `path`. A caller that removes
    what a killed process has left names its own. By default only the owner can read the file.
    """
    unfinished = unfinished or path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            yield file
        os.replace(unfinished, path)
    except BaseException:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise
