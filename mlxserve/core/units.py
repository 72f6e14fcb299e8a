"""Reads and writes sizes as people spell them."""

import math
import re

from mlxserve.core.errors import UserError

KIB, MIB, GIB, TIB = 1024, 1024**2, 1024**3, 1024**4
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")
_DURATION_PART = re.compile(
    r"((?:\d{1,20}+(?:\.\d*+)?+|\.\d++)(?:e[+-]?\d{1,2})?+)\s*+([a-z\u00b5]*+)\s*+", re.A
)
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,8}}", re.A)
_SECONDS = {
    name: seconds
    for seconds, names in (
        (1e-9, "ns"),
        (1e-6, "us \u00b5s"),
        (1e-3, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
} | {"": 1}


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


def parse_duration(text: str) -> float:
    """Seconds in `90`, `10m`, `1h30m`, `500ms`, `2 hours` or `inf`. A minus sign applies to the whole."""
    words = text.strip().lower()
    sign, words = (-1, words[1:]) if words.startswith("-") else (1, words.removeprefix("+"))
    if words in ("inf", "infinity"):
        return sign * math.inf
    parts = _DURATION_PART.findall(words) if _DURATION.fullmatch(words) else []
    if not parts or any(unit not in _SECONDS or (not unit and len(parts) > 1) for _, unit in parts):
        raise UserError(f"{text!r:.60} is not a duration. Write it like 90 (seconds), 10m or 1h30m.")
    return sign * sum(float(number) * _SECONDS[unit] for number, unit in parts)
