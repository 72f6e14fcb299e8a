"""Reads the flags whose values have a syntax of their own: vLLM's counts and its JSON objects."""

import json
import re
from decimal import Decimal
from typing import Any

from mlxserve.core.errors import UserError

_COUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT]?)", re.A)
_TOKEN_LIMITS = ("max_tokens", "max_new_tokens")


def parse_count(text: str) -> int:
    """Read a whole number as vLLM does, for which `32k` is 32,000 and `32K` is 32,768."""
    match = _COUNT.fullmatch(text.strip())
    if match is None or ("." in match[1] and not match[2]):
        raise UserError(f"{text!r} is not a whole number. Write it like 4096, 32k (32,000) or 32K (32,768).")
    base = 1024 if match[2].isupper() else 1000
    power: int = base ** ("", "k", "m", "g", "t").index(match[2].lower())
    return int(Decimal(match[1]) * power)


def parse_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text) if text else {}
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UserError(
            f"{flag} is {text!r:.200}, which is not a JSON object. "
            """Write it like '{"name": 1}', with single quotes for the shell."""
        )
    return value


def parse_generation_config(flag: str, text: str | None) -> dict[str, Any]:
    """Return the checked values of a generation config, as RequestDefaults takes them."""
    from mlxserve.checkpoint.text.sampling import SAMPLING_RANGES, sampling_values  # not needed for --help

    given, keys = parse_object(flag, text), (*SAMPLING_RANGES, "do_sample", *_TOKEN_LIMITS)
    if unknown := [key for key in given if key not in keys]:
        raise UserError(f"{flag} cannot set {unknown[0]!r:.60}. It takes {', '.join(keys)}.")
    if not isinstance(given.get("do_sample", True), bool):
        raise UserError(f"{flag}: do_sample is {given['do_sample']!r}. Set it to true or false.")
    values = sampling_values(given, flag)
    for name in _TOKEN_LIMITS:
        if (value := given.get(name)) is None:
            continue
        if type(value) is not int or value < 1:
            raise UserError(f"{flag}: {name} is {value!r}. Set it to a whole number from 1.")
        values[name] = value
    return values
