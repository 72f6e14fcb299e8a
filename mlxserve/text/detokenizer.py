"""Tokens to text, one at a time."""

import codecs
from collections.abc import Sequence

from mlxserve.text.vocabulary import Vocabulary

_LONGEST_PARTIAL_CHARACTER_BYTES = 3
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the start of a character until it is whole. Bytes that never make one are left out."""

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
