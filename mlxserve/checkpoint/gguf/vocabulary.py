"""Reads the token list of a GGUF file, with each token's type."""

import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import Array, damaged
from mlxserve.checkpoint.text.chat_formats import ChatFormat, find_chat_format

# A file has one EOS id, where a model may end its turn with any of these.
END_MARKERS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
)
_MERGES = "tokenizer.ggml.merges"
# Older converters, and Ollama's, give their padding the type of a user-defined token.
_PADDING = re.compile(r"\[PAD[0-9]+\]")


@dataclass(frozen=True)
class GgufVocabulary:
    """Holds a file's tokens without the padding at their end, which must never be sampled."""

    tokens: list[str]
    types: list[int]
    ids: dict[str, int]
    listed: int
    """How many tokens the file lists, padding included."""
    chat_format: ChatFormat | None

    def of_type(self, wanted: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.types, strict=True) if kind == wanted]


def read_list(fields: Fields, key: str, item: type, length: int | None = None) -> list[Any]:
    array = fields.get(key)
    try:
        values = array.unpack() if isinstance(array, Array) else None
    except UnicodeDecodeError as error:
        raise damaged(fields.origin, f"{key} holds {error.object[:40]!r}, which is not UTF-8") from None
    if values is None or length not in (None, len(values)) or (values and type(values[0]) is not item):
        items = {
            str: "strings",
            bool: "true or false",
            int: "whole numbers",
            float: "floating-point numbers",
        }[item]
        raise fields.invalid(key, f"a list of {items}" if length is None else f"a list of {length:,} {items}")
    return values


def has_merges(fields: Fields) -> bool:
    return fields.get(_MERGES) is not None


def read_merges(fields: Fields, vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    merges, ids, tokens = [], vocabulary.ids, vocabulary.tokens
    for merge in read_list(fields, _MERGES, str):
        left, _, right = merge.partition(" ")
        # Tokenizers panics on some bad merges, which prints a Rust trace.
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(fields.origin, f"the merge {merge!r:.100} does not join two tokens into a third")
        # The vocabulary's own strings take no more memory, where Gemma's million halves would.
        merges.append((tokens[ids[left]], tokens[ids[right]]))
    return merges


def read_vocabulary(
    fields: Fields, embedding_rows: int | None = None, needed_text: str = ""
) -> GgufVocabulary:
    """Drops added tokens beyond the `embedding_rows`, such as the image token in Ollama's Gemma 3.

    An ordinary token there, or one that `needed_text` holds, stays, so that the model is refused.
    """
    tokens = read_list(fields, "tokenizer.ggml.tokens", str)
    listed = len(tokens)
    types: list[int] = [TokenType.NORMAL] * listed
    if fields.get("tokenizer.ggml.token_type") is not None:
        types = read_list(fields, "tokenizer.ggml.token_type", int, listed)
    # With an ordinary token beyond the rows the model is refused anyway, and by its true size.
    rows = listed if embedding_rows is None or TokenType.NORMAL in types[embedding_rows:] else embedding_rows
    while tokens and (
        types[-1] == TokenType.UNUSED
        or _PADDING.fullmatch(tokens[-1])
        or (len(tokens) > rows and tokens[-1] not in needed_text)
    ):
        del tokens[-1], types[-1]
    if not tokens:
        raise damaged(fields.origin, "its vocabulary is empty")
    # Tokenizers has no place for an empty token, and leaving one out would shift the vocabulary's size.
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) != len(tokens):
        repeated = next(token for index, token in enumerate(tokens) if ids[token] != index)
        raise damaged(fields.origin, f"the token {repeated!r:.100} appears twice")
    chat_format = find_chat_format(ids)
    # Fine-tunes often add their end marker as plain text, and converters change the types of others.
    for marker in ids.keys() & {*END_MARKERS, *(chat_format.special_tokens if chat_format else ())}:
        types[ids[marker]] = TokenType.CONTROL
    return GgufVocabulary(tokens, types, ids, listed, chat_format)
