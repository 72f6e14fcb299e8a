"""Knows the bytes that each token stands for, and turns tokens into text one at a time."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

# All of a large vocabulary would take 20 MiB, which a server would go on collecting for days.
_RECENT_TOKENS = 4096
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_LONGEST_PARTIAL_CHARACTER_BYTES = 3
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def _byte_level_alphabet() -> dict[str, int]:
    """Return each byte by its letter in byte-level BPE: itself if printable, or else U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


def _decoder_types(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for part in decoder.get("decoders", ()):
        yield from _decoder_types(part)


class Vocabulary:
    """Gives the bytes of each token.

    The tokenizers library only decodes to text, which turns a part of a character into U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        decoder = tokenizer.decoder
        self._decoders = set(_decoder_types(json.loads(decoder.__getstate__()))) if decoder else set()
        added = tokenizer.get_added_tokens_decoder()
        self._added_bytes = {token: entry.content.encode() for token, entry in added.items()}
        self._recent: dict[int, bytes] = {}
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.special = frozenset(token for token, entry in added.items() if entry.special)

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, with any leading space. A padding row of the model has none."""
        if (known := self._recent.get(token)) is None:
            if len(self._recent) >= _RECENT_TOKENS:
                self._recent.clear()
            known = self._recent[token] = self._added_bytes.get(token) or self._spell(token)
        return known

    def label(self, token: int) -> str:
        """Return the token's name in logprobs.

        One that is not whole characters is spelled out, as OpenAI does.
        """
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders and all(letter in _ALPHABET for letter in piece):
            return bytes(_ALPHABET[letter] for letter in piece)
        if "ByteFallback" in self._decoders and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoders strip the space of a text's first piece, so put another piece before this one.
        decoder = self._tokenizer.decoder
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text.removeprefix("a").encode()


class Detokenizer:
    """Turns tokens into text, and holds back the start of a character until it is whole.

    Bytes that never make a character are left out.
    """

    def __init__(
        self, vocabulary: Vocabulary, hidden: frozenset[int] = frozenset(), prompt: Sequence[int] = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._decoder = _Utf8Decoder(errors="ignore")
        # A prompt of token ids may end inside a character, which the reply then completes.
        for token in prompt[-_LONGEST_PARTIAL_CHARACTER_BYTES:]:
            self.push(token)

    def push(self, token: int, show_hidden: bool = False) -> str:
        if token in self._hidden and not show_hidden:
            return ""
        return self._decoder.decode(self._vocabulary.bytes_of(token))
