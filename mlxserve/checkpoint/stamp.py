"""Tells one version of a model's files from another, while reading little of them."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlxserve.checkpoint.gguf.parts import part_paths

Stamp = tuple[tuple[str, int, int, int, int], ...]
"""Each file's path, inode, size, modification time and checksum.

The checksum shows a file that was overwritten with its time kept. The change time would too, but chmod and
macOS's extended attributes also move that, and a reply must not fail for them.
"""

_READ_SUFFIXES = (".safetensors", ".jinja", ".index.json", "config.json")
_READ_JSON = {
    "added_tokens.json",
    "chat_template.json",
    "config_sentence_transformers.json",
    "modules.json",
    "special_tokens_map.json",
    "tokenizer.json",
}
# A file of up to this many blocks is summed whole.
_BLOCKS, _BLOCK_BYTES = 16, 4096
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def stamp_files(models: Iterable[Path], before: Stamp = ()) -> Stamp:
    """Stamp these folders or GGUF files. Links are followed, and a missing file is left out.

    Listing a folder takes a file descriptor. Without one, the files of `before` are looked at again,
    and keep their checksums.
    """
    try:
        paths = sorted(str(path) for model in models for path in _files_of(model))
    except OSError as error:
        paths = [path for path, *_ in before] if error.errno in _OUT_OF_DESCRIPTORS else []
    stamp, checksums = [], {path: checksum for path, *_, checksum in before}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            with contextlib.suppress(OSError):
                checksums[path] = _checksum(path, status.st_size)
            stamp.append((path, status.st_ino, status.st_size, status.st_mtime_ns, checksums.get(path, 0)))
    return tuple(stamp)


def total_bytes(stamp: Stamp) -> int:
    return sum(size_bytes for _, _, size_bytes, _, _ in stamp)


def _checksum(path: str, size_bytes: int) -> int:
    """Sum blocks that are spread evenly over the file."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        offsets = range(0, size_bytes, max(size_bytes // _BLOCKS, _BLOCK_BYTES))
        return zlib.crc32(b"".join(os.pread(descriptor, _BLOCK_BYTES, offset) for offset in offsets))
    finally:
        os.close(descriptor)


def _files_of(model: Path) -> Iterator[Path]:
    if not model.is_dir():
        yield from part_paths(model)
        return
    for path in model.iterdir():
        if path.name.startswith("."):  # Finder's, Git's and downloaders' own files
            continue
        if path.name.endswith(_READ_SUFFIXES) or path.name in _READ_JSON:
            yield path
        elif path.is_dir():
            # A template for tools, and an embedding model's pooling.
            yield from (path / "tool_use.jinja", path / "config.json")
