"""Which pages of the prefix cache belong to a stored response, so that deleting it can remove them."""

import bisect
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from mlxserve.core.pages import page_key, root_key


@dataclass(frozen=True)
class CachedTokens:
    """A response's prompt and reply, as the prefix cache knows them."""

    model: str
    cache_salt: str
    tokens: "array[int]"

    def shared_with(self, other: "CachedTokens") -> int:
        """Returns the length of the prefix whose pages the two have in common."""
        if (self.model, self.cache_salt) != (other.model, other.cache_salt):
            return 0
        lengths = range(1, min(len(self.tokens), len(other.tokens)) + 1)
        return bisect.bisect_left(lengths, True, key=lambda end: self.tokens[:end] != other.tokens[:end])

    def kept_for(self, others: Iterable["CachedTokens"]) -> int:
        """Returns how many of the first tokens must stay cached, because other responses share them.

        So the pages of a conversation go with the last of its responses, in whatever order they are deleted.
        """
        return max(map(self.shared_with, others), default=0)

    def keys_after(self, kept_tokens: int, page_tokens: int) -> frozenset[bytes]:
        """Returns the key of every page, and of every snapshot there may be, that holds a later token."""
        keys, previous = set[bytes](), root_key(self.cache_salt)
        for start in range(0, len(self.tokens) + 1, page_tokens):
            page = self.tokens[start : start + page_tokens]
            # A snapshot is named by the tokens of its unfinished page, which may be none.
            lengths = range(max(kept_tokens + 1 - start, 0), len(page) + 1)
            keys.update(page_key(previous, page[:length]) for length in lengths)
            previous = page_key(previous, page)
        return frozenset(keys)
