"""Reads a model's small files as people really save them."""

import json
from pathlib import Path
from typing import Any

from mlxserve.core.errors import UserError

_HEAD_BYTES = 256


def explain_impostor(head: bytes) -> str | None:
    """Say what a file is, going by its first bytes, when it is a well-known stand-in for the real one."""
    start = head[:_HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
    if start.startswith((b"<!doctype html", b"<html")):
        return "is an HTML page, not the file itself. Download it again, from its direct link."
    return None


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Check the path, or download it again.") from None
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def decode_text(origin: Path | str, data: bytes) -> str:
    """Decode UTF-8 or UTF-16 as editors and PowerShell write them. `origin` is for the error message."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{origin} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8 or UTF-16, with either line ending."""
    return decode_text(path, _read_bytes(path))


def _parse_json(path: Path) -> Any:
    data = _read_bytes(path)
    if impostor := explain_impostor(data):
        raise UserError(f"{path} {impostor}")
    try:
        return json.loads(decode_text(path, data))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            "Mend it or download it again."
        ) from None


def read_json_list(path: Path) -> list[Any]:
    if not isinstance(value := _parse_json(path), list):
        raise UserError(f"{path} should hold a JSON list. Mend it or download it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := _parse_json(path), dict):
        raise UserError(f"{path} should hold a JSON object. Mend it or download it again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
