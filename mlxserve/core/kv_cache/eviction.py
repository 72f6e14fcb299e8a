"""Decides the order in which the prefix cache evicts its pages."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

# A sequence's pages count as used for as long as it takes other requests to fill this many times as many.
# A conversation, which came mostly from the cache, gets the larger figure.
# Plain recency would let a client's short side requests, for titles and the like, evict its conversation.
_GRACE, _CONVERSATION_GRACE = 8, 16
_SPARE_ENTRIES = 1024

_Rank = tuple[int, int]


class EvictionQueue:
    """Evicts the least recently used page, after a grace that grows with the length of its prompt.

    Time is counted in fresh pages taken.
    """

    def __init__(self) -> None:
        self._now = self._additions = 0
        self._overruled_until = 0
        """The end of the longest grace that an eviction has cut short."""
        self._kept_until: dict[int, int] = {}
        """This is kept while a page is held again, so that a short request cannot shorten its grace."""
        self._ranks: dict[int, _Rank] = {}
        self.expendable: set[int] = set()
        """The pages that have had no grace at all, and so go first."""
        self._heap: list[tuple[_Rank, int]] = []
        """It may hold entries that `_ranks` has since replaced."""

    def __len__(self) -> int:
        return len(self._ranks)

    def __contains__(self, page: int) -> bool:
        return page in self._ranks

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def note_fresh(self, fresh: Sequence[int]) -> None:
        self._now += len(fresh)
        for page in fresh:
            self._kept_until.pop(page, None)

    def take(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._ranks.pop(page, None)
        self.expendable.difference_update(pages)

    def note_used(self, pages: Sequence[int], worth_pages: int, is_conversation: bool) -> None:
        until = self._now + worth_pages * (_CONVERSATION_GRACE if is_conversation else _GRACE)
        for page in pages:
            self._kept_until[page] = max(until, self._kept_until.get(page, 0))

    def note_wanted_again(self) -> None:
        """Notes that an evicted page was wanted again: prompts that are partly evicted lose their grace.

        Otherwise a long conversation that is over would outlast a shorter one that goes on.
        """
        self._now = max(self._now, self._overruled_until)

    def add(self, page: int) -> None:
        self._additions += 1
        self._ranks[page] = rank = (self._kept_until.get(page, 0), self._additions)
        if not rank[0]:
            self.expendable.add(page)
        heapq.heappush(self._heap, (rank, page))
        if len(self._heap) > 2 * len(self._ranks) + _SPARE_ENTRIES:
            self._rebuild()

    def evict(self) -> int:
        while True:
            rank, page = heapq.heappop(self._heap)
            if self._ranks.get(page) == rank:
                del self._ranks[page]
                self.expendable.discard(page)
                self._overruled_until = max(self._overruled_until, rank[0])
                return page

    def renumber(self, moves: Mapping[int, int]) -> None:
        for page, target in moves.items():
            self._kept_until[target] = self._kept_until.pop(page, 0)
        self._ranks = {moves.get(page, page): rank for page, rank in self._ranks.items()}
        self.expendable = {moves.get(page, page) for page in self.expendable}
        self._rebuild()

    def _rebuild(self) -> None:
        self._heap = sorted((rank, page) for page, rank in self._ranks.items())
