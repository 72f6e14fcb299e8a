"""Counts the pages that a sequence needs when some of a model's layers have a sliding window.

Those layers have a pool of their own. Budgets count both pools in pages of the layers that see everything.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from mlxserve.core.units import ceil_div

# A prefill is promised pages for a chunk of this length beside its window. It takes more if they are free.
PROMISED_CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Window:
    """Describes the layers that have a sliding window."""

    tokens: int
    bytes_per_token: int
    page_cost: Fraction
    """One of their pages is as large as this many of the other layers'."""
    page_tokens: int
    chunk_tokens: int

    @property
    def most_pages(self) -> int:
        """A sequence needs this many: a window, the page that it is filling, and a chunk."""
        return ceil_div(self.tokens - 1, self.page_tokens) + 1 + ceil_div(self.chunk_tokens, self.page_tokens)

    @property
    def most_bytes(self) -> int:
        return self.most_pages * self.page_tokens * self.bytes_per_token

    def first_page(self, position: int) -> int:
        """Return the first page needed to go on from this position, or from the start of its page."""
        return max(position - position % self.page_tokens + 1 - self.tokens, 0) // self.page_tokens

    def cost(self, pages: int) -> int:
        return math.ceil(pages * self.page_cost)

    def pages_within(self, cost: int) -> int:
        return cost // self.page_cost


def pages_for(tokens: int, page_tokens: int, window: Window | None) -> int:
    """Return the pages of a budget that a sequence of this length needs."""
    pages = ceil_div(tokens, page_tokens)
    return pages + window.cost(min(pages, window.most_pages)) if window else pages


def tokens_within(pages: int, page_tokens: int, window: Window | None) -> int:
    """Return the length of the longest sequence that so many pages of a budget hold."""
    if window:
        pages = max(pages - window.cost(window.most_pages), pages // (1 + window.page_cost))
    return pages * page_tokens
