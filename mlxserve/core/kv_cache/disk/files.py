"""Stores the disk cache as FOLDER/v1/MODEL/KEY, with a file for each page or snapshot.

    file:  "MLXSKV01" | CRC-32 | page count | each page's length | each page's bytes

Numbers are 32-bit and little-endian. The checksum covers MODEL, KEY and all that follows it, so a file
under another name is refused too. That is also why nothing is synced: a file torn by a power cut is refused.
A file's modification time is when it was last wanted.
"""

import contextlib
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from mlxserve.core.files import atomic_write
from mlxserve.core.memory.ledger import OUT_OF_DESCRIPTORS

VERSION_FOLDER = "v1"
LABEL_NAME = "model.txt"
LABEL_SEPARATOR = "\0"
"""In a label, this stands between the name under which a model was served and the path of its files."""
UNFINISHED_SUFFIX = ".tmp"
_MAGIC = b"MLXSKV01"
_NUMBER = struct.Struct("<I")
_PRIVATE = 0o700
_TAG_NAME = "CACHEDIR.TAG"
# The first line is fixed by the Cache Directory Tagging Specification, which tar, borg and restic follow.
_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# mlxserve's disk cache. It holds prompts.\n"


def cache_folder(home: Path) -> Path:
    return home / "kv"


def tag_as_cache(folder: Path) -> Path:
    """Asks backup programs to skip the cache, and returns the folder that they will skip.

    That is only our own subfolder where the user has linked `folder` to one that holds other files too.
    """
    if {name for name in os.listdir(folder) if not name.startswith(".")} - {VERSION_FOLDER, _TAG_NAME}:
        folder /= VERSION_FOLDER
    tag = folder / _TAG_NAME
    if not tag.exists() or not tag.stat().st_size:
        tag.touch(0o600)
        tag.write_text(_CACHE_TAG, encoding="ascii")
    return folder


def file_bytes(pages: int, content_bytes: int) -> int:
    return len(_MAGIC) + (2 + pages) * _NUMBER.size + content_bytes


class PageFiles:
    """Reads and writes one model's files. Any number of threads and processes may use them at once."""

    def __init__(
        self,
        folder: Path,
        fingerprint: str,
        label: str,
        on_create: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        """`on_create` is given the folder that backups should skip, before the first write."""
        self._on_create = on_create
        self.folder = folder
        self._fingerprint = fingerprint
        self._label = label
        self._own = folder / VERSION_FOLDER / fingerprint

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: bytes, count: int, most_page_bytes: int) -> list[bytes] | None:
        """Returns a file's pages, or None if it is missing or damaged. A damaged one is removed.

        Raises OSError if no file descriptor is left, which says nothing about the file.
        """
        try:
            with open(self._path(key), "rb") as file:
                magic, checksum = file.read(len(_MAGIC)), file.read(_NUMBER.size)
                table = file.read((1 + count) * _NUMBER.size)
                stored_count, *lengths = struct.unpack(f"<{1 + count}I", table)
                pages = [file.read(min(length, most_page_bytes)) for length in lengths]
            if (magic, stored_count, checksum) == (_MAGIC, count, self._checksum(key, [table, *pages])):
                return pages
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise
            return None
        except struct.error:
            pass
        self.remove([key])
        return None

    def write(self, key: bytes, pages: Sequence[bytes], wanted_ns: int) -> None:
        if not (self._own / LABEL_NAME).exists():
            self._create()
        parts = [struct.pack(f"<{1 + len(pages)}I", len(pages), *map(len, pages)), *pages]
        unfinished = self._own / f"tmp{secrets.token_hex(4)}{UNFINISHED_SUFFIX}"
        with atomic_write(Path(self._path(key)), unfinished) as file:
            file.writelines([_MAGIC, self._checksum(key, parts), *parts])
            file.flush()
            os.utime(unfinished, ns=(wanted_ns, wanted_ns))

    def touch(self, key: bytes, wanted_ns: int) -> bool:
        """Sets when a file was last wanted. Returns False if there is no such file."""
        try:
            os.utime(self._path(key), ns=(wanted_ns, wanted_ns))
        except OSError:
            return self.has(key)
        return True

    def remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(OSError):
                os.unlink(self._path(key))

    def _path(self, key: bytes) -> str:
        return f"{self._own}/{key.hex()}"

    def _checksum(self, key: bytes, parts: Sequence[bytes]) -> bytes:
        checksum = zlib.crc32(self._fingerprint.encode() + key)
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return _NUMBER.pack(checksum)

    def _create(self) -> None:
        for folder in (self.folder, self._own.parent, self._own):
            folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
            folder.chmod(_PRIVATE)
        self._on_create(tag_as_cache(self.folder))
        with open(
            os.open(self._own / LABEL_NAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb"
        ) as file:
            file.write(self._label.encode(errors="replace"))
