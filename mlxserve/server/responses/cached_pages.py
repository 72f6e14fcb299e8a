"""Which pages of the prefix cache belong to a stored response, so that deleting it can remove them."""

import bisect
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from mlxserve.core.pages import page_key, root_key

_TOKEN_BYTES = array("I").itemsize
_CHUNK_BYTES = 512 * _TOKEN_BYTES


@dataclass(frozen=True, slots=True)
class CachedTokens:
    """A response's prompt and reply, as the prefix cache knows them."""

    model: str
    cache_salt: str
    page_tokens: int
    chunks: tuple[bytes, ...]
    """The packed tokens, cut at fixed places so that responses can share the chunks of a common prefix."""

    @classmethod
    def of(cls, model: str, cache_salt: str, page_tokens: int, tokens: Iterable[int]) -> "CachedTokens":
        data = array("I", tokens).tobytes()
        starts = range(0, len(data), _CHUNK_BYTES)
        return cls(
            model, cache_salt, page_tokens, tuple(data[start : start + _CHUNK_BYTES] for start in starts)
        )

    @property
    def tokens(self) -> "array[int]":
        return array("I", b"".join(self.chunks))

    def __len__(self) -> int:
        return sum(map(len, self.chunks)) // _TOKEN_BYTES

    def shared_with(self, other: "CachedTokens") -> int:
        """Returns the length of the prefix whose pages the two have in common."""
        if (self.model, self.cache_salt) != (other.model, other.cache_salt):
            return 0
        shared_bytes = 0
        for own, others in zip(self.chunks, other.chunks, strict=False):
            if own != others:
                shared_bytes += _common_bytes(own, others)
                break
            shared_bytes += len(own)
        return shared_bytes // _TOKEN_BYTES

    def kept_for(self, others: Iterable["CachedTokens"]) -> int:
        """Returns how many of the first tokens must stay cached, because other responses share them.

        So the pages of a conversation go with the last of its responses, in whatever order they are deleted.
        """
        return max(map(self.shared_with, others), default=0)

    def keys_after(self, kept_tokens: int) -> frozenset[bytes]:
        """Returns the key of every page, and of every snapshot there may be, that holds a later token."""
        keys, previous = set[bytes](), root_key(self.cache_salt)
        tokens = self.tokens
        for start in range(0, len(tokens) + 1, self.page_tokens):
            page = tokens[start : start + self.page_tokens]
            # A snapshot is named by the tokens of its unfinished page, which may be none.
            lengths = range(max(kept_tokens + 1 - start, 0), len(page) + 1)
            keys.update(page_key(previous, page[:length]) for length in lengths)
            previous = page_key(previous, page)
        return frozenset(keys)


def _common_bytes(one: bytes, other: bytes) -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda end: one[:end] != other[:end])
