"""Drafts by n-gram lookup: a sequence is likely to go on as it did the last time it had the same tokens."""

from array import array
from collections.abc import Iterator, Sequence

_GRAM_SIZES = (6, 3)
_SLOTS_PER_TOKEN, _SPARE_TOKENS = 4, 4096
# Copies of a long prompt share its pages but not their tables, so a batch divides these slots among them.
_BATCH_SLOTS, _LEAST_SHARE_SLOTS = 2**20, 2**16
_LONGEST_MATCH = 32
# The chance that the next token matches too, by the bit length of the match so far.
_FIRST_CHANCES = (0.0, 0.0, 0.4, 0.55, 0.75, 0.88, 0.95)
_LEARNING_RATE = 1 / 16


class NgramIndex:
    """Proposes one sequence's drafts from its own earlier tokens.

    It compares its prediction with every token, drafted or not, so it learns its own accuracy for free.
    """

    def __init__(self, tokens: Sequence[int], batch: int = 1) -> None:
        """`tokens` is the sequence's own array, which grows."""
        self._tokens = tokens
        # By the hash of a few tokens, the position that last followed them. A collision only costs a draft.
        share = max(_BATCH_SLOTS // batch, _LEAST_SHARE_SLOTS)
        self._followers = array("i", [0]) * (min(_SLOTS_PER_TOKEN * (len(tokens) + _SPARE_TOKENS), share) + 1)
        self._indexed_from = self._indexed_to = self._seen = len(tokens)
        self._source = self._match = 0
        """The `_match` tokens before position `_source` equal the last ones seen."""
        self._chances = list(_FIRST_CHANCES)

    def index_back(self, count: int) -> None:
        """Indexes `count` more tokens of the prompt, the latest first, so that no step grows with depth."""
        end, followers = self._indexed_from, self._followers
        self._indexed_from = max(end - count, 0)
        for position, slot in self._slots(self._indexed_from, end):
            if followers[slot] < position:
                followers[slot] = position

    def propose(self, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Returns the likely next tokens, and for each the chance that it and all before it are right."""
        self._catch_up()
        tokens: list[int] = []
        chances: list[float] = []
        chance, period = 1.0, self._seen - self._source
        for ahead in range(most if self._match else 0):
            chance *= self._chances[min(self._match + ahead, _LONGEST_MATCH).bit_length()]
            if chance < least_chance:
                break
            tokens.append(self._tokens[self._source + ahead % period])
            chances.append(chance)
        return tokens, chances

    def _catch_up(self) -> None:
        tokens = self._tokens
        for position in range(self._seen, len(tokens)):
            if not self._match:
                break
            is_right, kind = tokens[self._source] == tokens[position], self._match.bit_length()
            self._chances[kind] += _LEARNING_RATE * (is_right - self._chances[kind])
            self._source += 1
            self._match = min(self._match + 1, _LONGEST_MATCH) if is_right else 0
        self._seen = len(tokens)
        for position, slot in self._slots(self._indexed_to, self._seen):
            self._followers[slot] = position
        self._indexed_to = self._seen
        if self._match < max(_GRAM_SIZES):
            for _, slot in self._slots(self._seen, self._seen + 1):
                self._consider(self._followers[slot])

    def _slots(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yields each position in the range with the slot of each n-gram that ends just before it."""
        offset, slot_count = max(start - max(_GRAM_SIZES), 0), len(self._followers)
        window = tuple(self._tokens[offset:end])
        for size in _GRAM_SIZES:
            for index in range(max(start, size) - offset, end - offset):
                yield offset + index, hash(window[index - size : index]) % slot_count

    def _consider(self, source: int) -> None:
        tokens, match = self._tokens, 0
        while match < min(source, _LONGEST_MATCH) and tokens[source - 1 - match] == tokens[-1 - match]:
            match += 1
        if match > self._match and match >= min(_GRAM_SIZES):
            self._source, self._match = source, match
