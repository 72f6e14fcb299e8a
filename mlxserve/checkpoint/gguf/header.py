"""Parses the header of one GGUF file, trusting none of its counts and lengths.

    "GGUF" | version | tensor count | key count | keys and values | tensor table | padding | tensor data

gguf.GGUFReader takes seconds and hundreds of megabytes on a large vocabulary, and checks little.
"""

import mmap
import stat
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import explain_impostor
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB, ceil_div

_MAGIC = b"GGUF"
_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT_BYTES = 32
_MAX_AXES = 4
# Far beyond any real file. They bound the time and memory that a damaged count can cost in a large one.
_MAX_HEADER_BYTES = 100 * MIB
_MAX_NAME_BYTES = 2**16
_MAX_ENTRIES = 2**16
_MAX_ARRAY_ITEMS = 2**21

_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


def damaged(path: Path | str, cause: str) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Download it again.")


@dataclass(frozen=True, repr=False)
class Array:
    """Holds a list of the metadata, packed until it is needed, since a vocabulary is most of a header."""

    item_type: int
    count: int
    data: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count:,} {'strings' if self.item_type == _STRING else 'numbers'}"

    def __contains__(self, text: object) -> bool:
        """Search a list of strings without unpacking it."""
        data = str(text).encode()
        return _LENGTH.pack(len(data)) + data in self.data

    def unpack(self) -> list[Any]:
        """Raises UnicodeDecodeError if a string is not UTF-8."""
        if self.item_type != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBER_FORMATS[self.item_type]}", self.data))
        strings, data, end = [], self.data, 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode())
        return strings


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """Holds a row of the tensor table, not yet checked against the file."""

    name: str
    type_id: int
    shape: tuple[int, ...]
    """Outermost axis first, which is the reverse of the file's order."""
    offset_bytes: int
    """From the start of the tensor data."""


@dataclass(frozen=True)
class Header:
    """Holds the metadata and the tensor table of one GGUF file."""

    path: Path
    metadata: Mapping[str, int | float | bool | str | Array]
    tensors: tuple[TensorRecord, ...]
    alignment_bytes: int
    data_offset_bytes: int
    file_bytes: int

    @property
    def fields(self) -> Fields:
        return Fields(self.metadata, str(self.path))


def read_header(path: Path) -> Header:
    """Works for any architecture and tensor type, and decodes no array."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise UserError(f"{path} is not a regular file. Give the path of a GGUF file.")
        with path.open("rb") as file:
            _check_magic(path, file.read(256))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Check the path, or download it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _check_magic(path: Path, head: bytes) -> None:
    if impostor := explain_impostor(head):
        raise UserError(f"{path} {impostor}")
    if head.startswith(_GGML_MAGICS):
        raise UserError(f"{path} is in the GGML format, which came before GGUF. Download a GGUF file.")
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise UserError(
            f"{path} is not a GGUF file: it begins with {head[:8]!r}. "
            "Give a GGUF file, or the folder of a safetensors model."
        )


def _shortest_decimal(value: float) -> float:
    """Return the number that a float32 was written as: 0.6, rather than 0.6000000238418579."""
    rounded = float(f"{value:.6g}")
    return rounded if struct.pack("<f", rounded) == struct.pack("<f", value) else value


class _Parser:
    """Reads the values of a header in order."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 0

    def header(self) -> Header:
        self._take(len(_MAGIC))
        self._check_version(self._number("I"))
        tensor_count = self._count("tensors", _MAX_ENTRIES)
        metadata = {}
        for _ in range(self._count("metadata keys", _MAX_ENTRIES)):
            if (key := self._string("a key", _MAX_NAME_BYTES)) in metadata:
                raise damaged(self._path, f"the key {key!r:.100} appears twice")
            metadata[key] = self._value(f"{key!r:.100}")
        tensors = tuple(self._tensor() for _ in range(tensor_count))
        fields = Fields(metadata, str(self._path))
        alignment_bytes = fields.count("general.alignment", _DEFAULT_ALIGNMENT_BYTES)
        if alignment_bytes.bit_count() != 1:
            raise fields.invalid("general.alignment", "a power of two")
        data_offset_bytes = ceil_div(self._at, alignment_bytes) * alignment_bytes
        return Header(self._path, metadata, tensors, alignment_bytes, data_offset_bytes, len(self._data))

    def _check_version(self, version: int) -> None:
        if version in _VERSIONS:
            return
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise UserError(f"{self._path} is a big-endian GGUF file. Download the little-endian one.")
        remedy = "Download a newer conversion." if version == 1 else "Upgrade mlxserve, or download it again."
        raise UserError(f"{self._path} is GGUF version {version}, and only 2 and 3 are supported. {remedy}")

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self._string(f"the value of {key}", _MAX_HEADER_BYTES)
        if kind == _ARRAY:
            return self._array(key)
        value = self._number(self._number_format(kind, key))
        return _shortest_decimal(value) if kind == _FLOAT32 else value

    def _number_format(self, kind: int, key: str) -> str:
        if kind not in _NUMBER_FORMATS:
            cause = "is an array of arrays" if kind == _ARRAY else f"has the unknown value type {kind}"
            raise damaged(self._path, f"{key} {cause}")
        return _NUMBER_FORMATS[kind]

    def _array(self, key: str) -> Array:
        kind = self._number("I")
        count = self._count(f"items in {key}", _MAX_ARRAY_ITEMS)
        if kind != _STRING:
            return Array(kind, count, self._take(count * struct.calcsize(self._number_format(kind, key))))
        # The hot loop: bounds are left to unpack_from, and to _take at the end.
        data, end, length_at = self._data, self._at, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += _LENGTH.size + length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self._past_the_end() from None
        return Array(kind, count, self._take(end - self._at))

    def _tensor(self) -> TensorRecord:
        name = self._string("a tensor's name", _MAX_NAME_BYTES)
        if not name.isprintable():
            raise damaged(self._path, f"a tensor is named {name!r:.100}")
        if not 1 <= (axes := self._number("I")) <= _MAX_AXES:
            raise damaged(self._path, f"tensor {name} has {axes:,} axes")
        shape = [self._number("Q") for _ in range(axes)]
        return TensorRecord(name, self._number("I"), tuple(reversed(shape)), self._number("Q"))

    def _string(self, what: str, max_bytes: int) -> str:
        try:
            return self._take(self._count(f"bytes in {what}", max_bytes)).decode()
        except UnicodeDecodeError:
            raise damaged(self._path, f"{what} is not UTF-8") from None

    def _count(self, what: str, highest: int) -> int:
        count: int = self._number("Q")
        if count > highest:
            raise damaged(self._path, f"its header claims {count:,} {what}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, size_bytes: int) -> bytes:
        start, self._at = self._at, self._at + size_bytes
        if self._at > len(self._data):
            raise self._past_the_end()
        if self._at > _MAX_HEADER_BYTES:
            raise damaged(self._path, f"its header claims to be over {_MAX_HEADER_BYTES // MIB} MiB long")
        return self._data[start : self._at]

    def _past_the_end(self) -> UserError:
        return UserError(
            f"{self._path} is cut short or damaged: its header runs past the end of its "
            f"{len(self._data):,} bytes. Download it again."
        )
