"""Tells one version of a model's files from another, without reading them."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlxserve.checkpoint.gguf.parts import part_paths

Stamp = tuple[tuple[str, int, int, int, int], ...]
"""Each file's path, inode, size, modification time and change time. No writer can keep the last."""

_READ_SUFFIXES = (".safetensors", ".json", ".jinja")


def stamp_files(models: Iterable[Path], before: Stamp = ()) -> Stamp:
    """Stamp these folders or GGUF files. Links are followed, and a missing file is left out.

    Listing a folder takes a file descriptor. Without one, the files of `before` are looked at again.
    """
    try:
        paths = sorted(str(path) for model in models for path in _files_of(model))
    except OSError as error:
        paths = [path for path, *_ in before] if error.errno in (errno.EMFILE, errno.ENFILE) else []
    stamp = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamp.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(stamp)


def _files_of(model: Path) -> Iterator[Path]:
    if not model.is_dir():
        yield from part_paths(model)
        return
    for path in model.iterdir():
        if path.name.startswith("."):  # Finder's, Git's and downloaders' own files
            continue
        if path.name.endswith(_READ_SUFFIXES):
            yield path
        elif path.is_dir():
            # A template for tools, and an embedding model's pooling.
            yield from (path / "tool_use.jinja", path / "config.json")
