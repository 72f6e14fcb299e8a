"""Moves a sequence's sliding window along its pages, and decides which of those stay in the prefix cache.

A prompt can resume only where a whole window is cached. Keeping every window would cost as much as having
none, so the pages before the likely places get the usual grace, and the rest of a prompt's go first.
"""

from collections import abc

from mlxserve.core.kv_cache.disk.tier import is_worth_writing
from mlxserve.core.kv_cache.groups import PageGroup
from mlxserve.core.kv_cache.prefix_match import PrefixMatch, resume_points
from mlxserve.core.kv_cache.window import Window
from mlxserve.core.sequence import Sequence
from mlxserve.core.units import ceil_div


class SlidingWindows:
    """Does for the pages of the layers with a window what `KVCacheManager` does for the others."""

    def __init__(self, window: Window, group: PageGroup) -> None:
        self._window, self._page_tokens = window, window.page_tokens
        self.group, self._pool = group, group.pool
        self.prompt_pages_published = 0

    def resumable(self, match: PrefixMatch) -> PrefixMatch:
        """Returns the longest part of a match at whose end the whole window is cached."""
        end = index = len(match.page_keys)
        while index > self._window.first_page(end * self._page_tokens):
            index -= 1
            if not self.group.is_cached(match.page_keys[index]):
                end = index
        return PrefixMatch(end * self._page_tokens, match.page_keys[:end], None, match.matched_tokens)

    def keys_of(self, match: PrefixMatch) -> abc.Sequence[bytes]:
        return match.page_keys[self._window.first_page(match.position) :]

    def pages_at_start(self, sequence: Sequence, position: int) -> int:
        """Returns the pages that a sequence is admitted with: the window before `position`, and a chunk."""
        end = min(len(sequence.tokens), position + self._window.chunk_tokens)
        return ceil_div(end, self._page_tokens) - self._window.first_page(position)

    def start(self, sequence: Sequence, match: PrefixMatch, pages: list[int]) -> None:
        window, sequence.window_start = self._window, self._window.first_page(match.position)
        sequence.window_pages = [0] * sequence.window_start + pages
        sequence.announced_window_pages, sequence.published_window_pages = 0, len(match.page_keys)
        size_pages = window.cost(ceil_div(window.tokens, self._page_tokens))
        points = {len(sequence.request.prompt) - 1, match.position, match.matched_tokens}
        sequence.kept_window_pages = {
            index
            for point in points | resume_points(sequence, size_pages * self._page_tokens)
            for index in range(window.first_page(point), point // self._page_tokens)
        }

    def lacking_pages(self, sequence: Sequence, end: int) -> int:
        """Returns how many more pages it takes to compute up to position `end`."""
        return max(ceil_div(end, self._page_tokens) - len(sequence.window_pages), 0)

    def publish(self, sequence: Sequence, full_pages: int) -> None:
        tier = self.group.tier if is_worth_writing(sequence.request) else None
        for index in range(max(sequence.published_window_pages, sequence.window_start), full_pages):
            self._pool.publish(sequence.window_pages[index], key := sequence.key(index, self._page_tokens))
            sequence.published_window_pages = index + 1
            self.prompt_pages_published += self._is_in_prompt(sequence, index)
            if tier and index in sequence.kept_window_pages:
                tier.spill.note(key, 0)

    def slide(self, sequence: Sequence) -> None:
        """Gives back the pages that have left the window. A draft counts only once it has been accepted."""
        first, sequence.window_start = sequence.window_start, self._window.first_page(sequence.computed)
        for index in range(first, sequence.window_start):
            page = sequence.window_pages[index : index + 1]
            if index in sequence.kept_window_pages:
                self._pool.release(page, sequence.continues_another, len(sequence.pages))
            elif self._is_in_prompt(sequence, index):
                self._pool.release_expendable(page)
            else:  # the next prompt may leave a reply anywhere, since it is tokenised anew
                self._pool.release(page)

    def free(self, sequence: Sequence, written_keys: abc.Sequence[bytes]) -> None:
        """Frees its last window. `written_keys` are those of all its pages, if they belong on the disk."""
        self.slide(sequence)
        if self.group.tier and (keys := written_keys[sequence.window_start :]):
            self.group.tier.spill.note_wanted(keys)
        held = sequence.window_pages[sequence.window_start :]
        self._pool.release(held, sequence.continues_another, len(sequence.pages))
        sequence.window_pages, sequence.window_start, sequence.kept_window_pages = [], 0, set()

    def _is_in_prompt(self, sequence: Sequence, index: int) -> bool:
        return (index + 1) * self._page_tokens <= len(sequence.request.prompt)
