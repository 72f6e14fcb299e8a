"""Keeps text that others wrote, such as file names and a model's answers, from driving the terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Every control character but newline and tab."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL_PICTURES = 0x2400


def printable(text: str) -> str:
    """Write each control character as its escape, and keep lines and tabs. This is for logs and messages."""
    return _CONTROL.sub(lambda match: _escape(match[0]), text)


def printable_line(text: str) -> str:
    """Also escape line breaks, direction marks and bytes that are not UTF-8. This is for names and cells."""
    return "".join(symbol if symbol.isprintable() else _escape(symbol) for symbol in text)


def printable_prose(text: str) -> str:
    """Show each control character as one symbol, which Markdown cannot take for markup. This is for the chat.

    The result is the same wherever a stream was cut into pieces.
    """
    return _CONTROL.sub(lambda match: _picture(match[0]), encodable(text).replace("\r", ""))


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON escapes and undecodable keystrokes bring, and UTF-8 refuses."""
    return _SURROGATE.sub("\ufffd", text)


def _escape(symbol: str) -> str:
    return ascii(symbol)[1:-1]


def _picture(symbol: str) -> str:
    return chr(_CONTROL_PICTURES + ord(symbol)) if symbol < " " else "\ufffd"
