"""Tracks who holds each page of the KV pool, and finds cached pages by a hash of their tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from mlxserve.core.kv_cache.eviction import EvictionQueue

# A resize copies the pool, so it must be rare; a large step would strand memory.
_GROWTH_FACTOR = 1.5
# Cached pages may swell the pool to this multiple of the most that was ever in use at once. Beyond it
# they are recycled, so that a generous budget never turns into a huge, mostly idle pool.
_CACHE_FACTOR = 4
KEY_BYTES = 16


def root_key(salt: str) -> bytes:
    """Returns the key before a first page. It is hashed apart, so that no salt can pass for a page's key."""
    return hashlib.blake2b(
        salt.encode(errors="surrogatepass"), digest_size=KEY_BYTES, person=b"salt"
    ).digest()


def page_key(previous_key: bytes, tokens: Sequence[int], tiles: Iterable[tuple[int, bytes]] = ()) -> bytes:
    """Names a full page by its tokens and everything before them.

    All images have the same tokens, so `tiles` gives the start and the digest of each that begins among them.
    """
    for start, digest in tiles:
        data = previous_key + start.to_bytes(8) + digest
        previous_key = hashlib.blake2b(data, digest_size=KEY_BYTES, person=b"tile").digest()
    return hashlib.blake2b(previous_key + array("I", tokens).tobytes(), digest_size=KEY_BYTES).digest()


def part_keys(key: bytes, pages: int) -> list[bytes]:
    """Returns a key for each page of something that takes several, such as a snapshot."""
    return [key, *(page_key(key, [index]) for index in range(1, pages))]


class PagePool:
    """Counts references to page numbers, which vLLM calls blocks. The runner holds their contents.

    Every allocated page is held (by one or more sequences), cached (free, but findable) or blank.
    """

    def __init__(
        self,
        capacity_pages: int,
        initial_pages: int,
        cache_floor_pages: int = 0,
        claim: Callable[[int, int], int] = lambda least_pages, most_pages: most_pages,
    ) -> None:
        """`claim` is asked before growing, and answers with the size that the pool may then have."""
        self.claim = claim
        self._cache_floor_pages = cache_floor_pages
        self.capacity_pages = capacity_pages
        self.allocated_pages = 0
        self._cache_limit_pages = cache_floor_pages
        self._holders: dict[int, int] = {}
        self._cached = EvictionQueue()
        self._blank: list[int] = []
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._evicted_keys: OrderedDict[bytes, None] = OrderedDict()
        self.drafted: set[int] = set()
        """Full pages whose KV the draft model has computed too."""
        self.on_evict: Callable[[bytes], None] = lambda key: None
        """Called while the page can still be found."""
        self._grow_to(initial_pages)

    @property
    def used_pages(self) -> int:
        return len(self._holders)

    @property
    def cached_pages(self) -> int:
        return len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def find_all(self, keys: Sequence[bytes]) -> list[int]:
        """Returns the pages of all these keys, or none if any is missing."""
        pages = [self._page_by_key[key] for key in keys if key in self._page_by_key]
        return pages if len(pages) == len(keys) else []

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def publish(self, page: int, key: bytes) -> None:
        """Makes a held, full page findable. Another page with this key keeps it only if it is held too."""
        if (duplicate := self.find(key)) is not None and duplicate in self._cached:
            self.withdraw([key])
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key
        if key in self._evicted_keys:
            del self._evicted_keys[key]
            self._cached.note_wanted_again()

    def publish_together(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        """Publishes the parts of a snapshot, which must never be mixed with those of a duplicate."""
        if len(keys) > 1:
            self.withdraw(keys)
        for page, key in zip(pages, keys, strict=True):
            self.publish(page, key)

    def withdraw(self, keys: Sequence[bytes]) -> None:
        """Takes these keys out of the prefix cache."""
        for key in keys:
            if (page := self._page_by_key.pop(key, None)) is None:
                continue
            del self._key_by_page[page]
            if page in self._cached:
                self._cached.take([page])
                self._blank.append(page)

    def used_with(self, shared: Sequence[int], fresh_count: int) -> int:
        """Returns how many pages would be in use after `acquire`."""
        return self.used_pages + fresh_count + sum(page in self._cached for page in shared)

    def acquire(self, shared: Sequence[int], fresh_count: int) -> list[int] | None:
        """Holds the `shared` pages and that many fresh ones, or returns None if they do not all fit."""
        needed_pages = self.used_with(shared, fresh_count)
        if needed_pages > self.capacity_pages:
            return None
        self._grow_for(needed_pages, fresh_count)
        if needed_pages > self.allocated_pages:
            return None
        self._cached.take(shared)
        for page in shared:
            self._holders[page] = self._holders.get(page, 0) + 1
        fresh = [self._blank.pop() if self._blank else self._evict() for _ in range(fresh_count)]
        self._holders.update(dict.fromkeys(fresh, 1))
        self._cached.note_fresh(fresh)
        self.drafted.difference_update(fresh)
        return [*shared, *fresh]

    def release(self, pages: Sequence[int], is_conversation: bool = False, depth_pages: int = 0) -> None:
        """Drops one reference to each page. A snapshot is cached as long as the `depth_pages` before it."""
        self._cached.note_used(pages, max(len(pages), depth_pages), is_conversation)
        # Last page first, so that a prefix is evicted from its end and its start stays of use.
        self.release_expendable(pages[::-1])

    def release_expendable(self, pages: Sequence[int]) -> None:
        """The same, but unless another holder gave them a grace, they are evicted before the pool grows."""
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_by_page:
                self._cached.add(page)
            else:
                self._blank.append(page)

    def shrink_to(self, pages: int) -> dict[int, int]:
        """Evicts what must go, and moves the rest below `pages`. Returns each moved page's new number."""
        while self.used_pages + len(self._cached) > pages:
            self._blank.append(self._evict())
        self._blank = sorted((page for page in self._blank if page < pages), reverse=True)
        moves = {page: self._blank.pop() for page in (*self._holders, *self._cached) if page >= pages}
        self._holders = {moves.get(page, page): count for page, count in self._holders.items()}
        self._cached.renumber(moves)
        self._key_by_page = {moves.get(page, page): key for page, key in self._key_by_page.items()}
        self._page_by_key = {key: page for page, key in self._key_by_page.items()}
        kept = self.drafted.difference(moves.values())
        self.drafted = {moves.get(page, page) for page in kept if page < pages or page in moves}
        self.allocated_pages = pages
        self._cache_limit_pages = max(self._cache_floor_pages, _CACHE_FACTOR * self.used_pages)
        return moves

    def _grow_for(self, needed_pages: int, fresh_count: int) -> None:
        self._cache_limit_pages = max(self._cache_limit_pages, _CACHE_FACTOR * needed_pages)
        spare_pages = len(self._blank) + len(self._cached.expendable)
        shortfall = max(fresh_count - spare_pages, needed_pages - self.allocated_pages)
        if shortfall <= 0 or self.allocated_pages >= min(self._cache_limit_pages, self.capacity_pages):
            return
        most_pages = max(self.allocated_pages + shortfall, int(self.allocated_pages * _GROWTH_FACTOR))
        most_pages = min(most_pages, self.capacity_pages)
        # For the cache's sake alone, a small step is not worth a resize.
        halfway_pages = (self.allocated_pages + most_pages + 1) // 2
        least_pages = needed_pages if needed_pages > self.allocated_pages else halfway_pages
        self.grow(least_pages, most_pages)

    def grow(self, least_pages: int, most_pages: int) -> None:
        self._grow_to(self.claim(least_pages, most_pages))

    def _grow_to(self, pages: int) -> None:
        pages = min(pages, self.capacity_pages)
        self._blank += reversed(range(self.allocated_pages, pages))
        self.allocated_pages = pages

    def _evict(self) -> int:
        page = self._cached.evict()
        self.on_evict(self._key_by_page[page])
        key = self._key_by_page.pop(page)
        del self._page_by_key[key]
        self._evicted_keys[key] = None
        if len(self._evicted_keys) > self.allocated_pages:
            self._evicted_keys.popitem(last=False)
        return page
