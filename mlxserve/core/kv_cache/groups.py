"""Keeps one pool of pages for each group of layers, and divides one budget between the pools.

Most models have one group. Layers with a sliding window form a second, since they give their pages back.
They cannot share the first's memory: MLX would copy an array that one layer reads when the next wrote to it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from mlxserve.core.kv_cache.disk.disk import Disk
from mlxserve.core.kv_cache.disk.tier import DiskTier
from mlxserve.core.kv_cache.page_pool import PagePool, part_keys
from mlxserve.core.kv_cache.window import Window
from mlxserve.core.step import WindowStore

# The windows' pool may grow to cache this many windows, however little of it is in use.
_CACHE_FLOOR_WINDOWS = 16


class Located(NamedTuple):
    """Divides the keys that a sequence reuses into those in a pool and those that must come from the disk."""

    found: list[int]
    missing: dict[bytes, int]
    """The number of pages of each key."""


@dataclass(frozen=True)
class PageGroup:
    """Holds the pool of one group of layers, and its part of the disk cache."""

    pool: PagePool
    tier: DiskTier | None

    def is_cached(self, key: bytes, pages: int = 1) -> bool:
        if self.pool.find(key) is not None and self.pool.find_all(part_keys(key, pages)):
            return True
        return self.tier is not None and self.tier.disk.has(key)

    def locate(self, counts: Mapping[bytes, int]) -> Located:
        located = Located([], {})
        for key, count in counts.items():
            if pages := self.pool.find_all(part_keys(key, count)):
                located.found.extend(pages)
            else:
                located.missing[key] = count
        return located

    def is_being_read(self, located: Located) -> bool:
        return self.tier is not None and any(map(self.tier.fetcher.is_reading, located.missing))

    def fetch(self, sequence_id: int, located: Located, held: list[int]) -> None:
        """Starts to read what is missing into the fresh pages, which follow the found ones in `held`."""
        assert self.tier is not None
        unused = iter(held[len(located.found) :])
        targets = {key: list(islice(unused, count)) for key, count in located.missing.items()}
        self.tier.fetcher.begin(sequence_id, held, targets)


class Sizes(NamedTuple):
    """Gives a number of pages for each group."""

    full: int
    window: int = 0


class PageGroups:
    """Counts both groups' pages as one pool's, and says when one pool must give memory to the other."""

    def __init__(
        self, full: PageGroup, window: Window | None, store: WindowStore | None, disk: Disk | None
    ) -> None:
        """The full group's pool brings the capacity and the `claim`, which then serve both."""
        self.full, self.windowed, self._window = full, None, window
        self.capacity_pages = full.pool.capacity_pages
        self.rebalanced: Sizes | None = None
        """The sizes that the pools should take before the next step."""
        if window and store:
            self._claim, full.pool.claim = full.pool.claim, self._claim_full
            floor_pages = _CACHE_FLOOR_WINDOWS * (window.tokens // window.page_tokens + 1)
            pool = PagePool(window.pages_within(self.capacity_pages), 0, floor_pages, self._claim_window)
            self.windowed = PageGroup(pool, DiskTier(disk, pool, store) if disk else None)
        self.all = [self.full, *filter(None, [self.windowed])]
        self.tiers = [group.tier for group in self.all if group.tier]

    @property
    def used(self) -> Sizes:
        return self._sizes(lambda pool: pool.used_pages)

    @property
    def allocated(self) -> Sizes:
        return self._sizes(lambda pool: pool.allocated_pages)

    @property
    def used_pages(self) -> int:
        return self.total(self.used)

    @property
    def allocated_pages(self) -> int:
        return self.total(self.allocated)

    @property
    def cached_pages(self) -> int:
        return self.total(self._sizes(lambda pool: pool.cached_pages))

    def total(self, sizes: Sizes) -> int:
        return sizes.full + (self._window.cost(sizes.window) if self._window else 0)

    def acquire(
        self, wanted: Sequence[tuple[Sequence[int], int]], allowed_pages: int
    ) -> list[list[int]] | None:
        """Holds each group's shared pages and so many fresh ones, or else none.

        If all would fit in `allowed_pages` but for one pool's unused part, it sets `rebalanced`.
        """
        held: list[list[int]] = []
        for group, (shared, fresh_count) in zip(self.all, wanted, strict=True):
            if (pages := group.pool.acquire(shared, fresh_count)) is None:
                if self.windowed:
                    self.release(held)
                    needed = (each.pool.used_with(*want) for each, want in zip(self.all, wanted, strict=True))
                    self.ask_for(Sizes(*needed), allowed_pages)
                return None
            held.append(pages)
        return held

    def release(self, held: Sequence[list[int]]) -> None:
        for group, pages in zip(self.all, held, strict=False):
            group.pool.release(pages)

    def ask_for(self, needed: Sizes, allowed_pages: int) -> None:
        """Shares what is spare evenly, so that two growing pools take from each other only a few times.

        Only what is held counts as spare, since a neighbour gives up no more than the pools need together.
        """
        allocated = self.allocated
        if self._window and self.total(needed) <= max(allowed_pages, self.total(allocated)):
            half = max(self.total(allocated) - self.total(needed), 0) // 2
            sizes = Sizes(needed.full + half, needed.window + self._window.pages_within(half))
            if allocated.full > sizes.full or allocated.window > sizes.window:
                self.rebalanced = sizes

    def sizes_within(self, pages: int) -> Sizes:
        """Returns the sizes to shrink to. Each pool keeps what it uses, and the same share of its cache."""
        if self._window is None:
            return Sizes(pages)
        used, allocated, cached = self.used, self.allocated, self._sizes(lambda pool: pool.cached_pages)
        weights = cached if any(cached) else Sizes(allocated.full - used.full, allocated.window - used.window)
        share = (pages - self.total(used)) * weights.window // max(self.total(weights), 1)
        window_pages = min(used.window + share, allocated.window)
        return Sizes(min(pages - self._window.cost(window_pages), allocated.full), window_pages)

    def _sizes(self, count: Callable[[PagePool], int]) -> Sizes:
        return Sizes(count(self.full.pool), count(self.windowed.pool) if self.windowed else 0)

    def _claim_beside(self, others: int, least_pages: int, most_pages: int) -> int:
        if (least_pages := others + least_pages) > self.capacity_pages:
            return 0
        return (
            min(self._claim(least_pages, min(others + most_pages, self.capacity_pages)), self.capacity_pages)
            - others
        )

    def _claim_full(self, least_pages: int, most_pages: int) -> int:
        allocated = self.allocated
        return max(
            self._claim_beside(self.total(Sizes(0, allocated.window)), least_pages, most_pages),
            allocated.full,
        )

    def _claim_window(self, least_pages: int, most_pages: int) -> int:
        """A resize copies the pool, so it grows to all that one sequence needs at once if it can."""
        window, allocated = self._window, self.allocated
        assert window is not None
        costs = window.cost(least_pages), window.cost(max(most_pages, window.most_pages))
        return max(window.pages_within(self._claim_beside(allocated.full, *costs)), allocated.window)
