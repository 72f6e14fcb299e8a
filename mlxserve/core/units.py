"""Reads and writes sizes as people spell them."""

import re

from mlxserve.core.errors import UserError

KIB, MIB, GIB, TIB = 1024, 1024**2, 1024**3, 1024**4
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")


def parse_size(text: str) -> int:
    """Bytes in `512MiB`, `8GB` or `1.5g`. K, M, G and T are powers of 1024 however they are spelled."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise UserError(f"{text!r} is not a size. Write it like 512MiB, 8GB or 1.5g.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def format_size(size_bytes: float) -> str:
    for name, unit, digits in (("GiB", GIB, 2), ("MiB", MIB, 0), ("KiB", KIB, 0)):
        if size_bytes >= unit:
            return f"{size_bytes / unit:,.{digits}f} {name}"
    return f"{size_bytes:.0f} B"


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
