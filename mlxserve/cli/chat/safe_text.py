"""Keeps text that others wrote from acting on the terminal."""

import re

_CONTROL_PICTURES = 0x2400
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def encodable(text: str) -> str:
    """Without lone surrogates, which JSON escapes and undecodable keystrokes bring, and UTF-8 refuses."""
    return _SURROGATE.sub("\ufffd", text)


def inert(text: str) -> str:
    """With a visible symbol for each control character but newline and tab. Safe on a stream's pieces."""
    return _UNPRINTABLE.sub(_symbol, encodable(text).replace("\r", ""))


def _symbol(match: re.Match[str]) -> str:
    code = ord(match.group())
    return chr(_CONTROL_PICTURES + code) if code < ord(" ") else "\ufffd"
