"""Allocates and frees the KV pages of sequences, reusing the prefix cache in the pool and on the disk."""

from collections.abc import Collection
from itertools import islice, takewhile
from typing import Literal

from mlxserve.core.kv_cache.disk.tier import DiskTier, is_worth_writing
from mlxserve.core.kv_cache.page_pool import PagePool, part_keys
from mlxserve.core.kv_cache.prefix_match import PrefixMatch, find_prefix_match, snapshot_positions
from mlxserve.core.kv_cache.snapshots import Snapshots
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.sequence import Sequence
from mlxserve.core.step import PageStore, Start
from mlxserve.core.units import ceil_div

Obstacle = Literal["no room", "fetching from disk"]


def forget(keys: Collection[bytes], limits: SchedulerConfig, pool: PagePool, tier: DiskTier | None) -> None:
    """Takes pages and snapshots out of the pool, and off the disk if they were in it or on their way there.

    What a running sequence holds stays. Files whose pages have left the pool are the caller's to remove.
    """
    pages = {key: page for key in keys if (page := pool.find(key)) is not None}
    unused = [key for key, page in pages.items() if not pool.is_held(page)]
    pool.withdraw([part for key in unused for part in part_keys(key, limits.snapshot_pages)])
    if tier:
        tier.spill.discard(unused + [key for key in keys if key not in pages and tier.disk.is_unwritten(key)])


class KVCacheManager:
    """Gives the scheduler pages for a sequence, starting with its longest cached prefix."""

    def __init__(
        self, limits: SchedulerConfig, pool: PagePool, store: PageStore, tier: DiskTier | None
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._store = store
        self._tier = tier
        self.snapshots = Snapshots(limits, pool, store, tier)
        self._searches: dict[int, tuple[tuple[int, ...], PrefixMatch]] = {}
        """Each waiting sequence's last prefix match and what it depended on, as it asks at every step."""

    @property
    def is_fetching(self) -> bool:
        return self._tier is not None and self._tier.fetcher.is_busy

    def uncomputed(self, sequence: Sequence) -> range:
        """Returns the positions that a sequence has yet to compute.

        For one that waits this is an estimate, since the pages found earlier may have been evicted.
        """
        if sequence.pages:
            return range(sequence.computed, len(sequence.tokens))
        while (key := self._next_key(sequence)) and self._is_cached(key, 1):
            sequence.found_pages += 1
        return range(sequence.found_pages * self._limits.page_tokens, len(sequence.tokens))

    def follows_another(self, sequence: Sequence, running: Collection[Sequence], room_tokens: int) -> bool:
        """Tells whether a running sequence is about to compute the page or snapshot that this one needs."""
        page_tokens = self._limits.page_tokens
        end = self.uncomputed(sequence).start + page_tokens
        if self._limits.has_state:
            reached = self._match(sequence, room_tokens).position
            return any(self.snapshots.will_serve(other, sequence, reached) for other in running)
        key = self._next_key(sequence)
        return key is not None and any(
            other.computed < end <= len(other.tokens) and other.key(sequence.found_pages, page_tokens) == key
            for other in running
        )

    def allocate(self, sequence: Sequence, room_tokens: int) -> Start | Obstacle:
        """Allocates pages for all of a waiting sequence's tokens, or says why it must go on waiting.

        All are taken at once, so that no prefill starts which cannot end.
        """
        if self._tier:
            if self._tier.fetcher.is_reading_for(sequence.id):
                return "fetching from disk"
            self._tier.fetcher.end(sequence.id)
        needed_pages = ceil_div(len(sequence.tokens), self._limits.page_tokens)
        # Spares the walk along its prefix at every step that it waits.
        if self._pool.used_pages + needed_pages - sequence.found_pages > self._pool.capacity_pages:
            return "no room"
        match = self._match(sequence, room_tokens)
        found, missing = self._locate(match)
        spare_count = sum(map(self._pool.is_held, found[: len(match.page_keys)]))
        spare_count *= self._limits.private_pages
        snapshot_pages = self._limits.snapshot_pages if match.snapshot_key else 0
        fresh_count = needed_pages + snapshot_pages + spare_count - len(found)
        if missing and self._tier and any(map(self._tier.fetcher.is_reading, missing)):
            return "fetching from disk"
        if (pages := self._pool.acquire(found, fresh_count)) is None:
            return "no room"
        del self._searches[sequence.id]
        fresh = pages[len(found) :]
        if not missing:
            return self._start(sequence, match, found, fresh[spare_count:], fresh[:spare_count])
        if not all(self._is_cached(key, count) for key, count in missing.items()):  # evicted since the search
            self._pool.release(pages)
            return self.allocate(sequence, room_tokens)
        assert self._tier is not None
        unused = iter(fresh)
        targets = {key: list(islice(unused, count)) for key, count in missing.items()}
        self._tier.fetcher.begin(sequence.id, pages, targets)
        sequence.fetched_keys.update(targets)
        return "fetching from disk"

    def pages_needed(self, waiting: Sequence, running: Collection[Sequence]) -> int:
        """Returns how large a pool a waiting sequence needs, if these are the only ones that run."""
        page_tokens = self._limits.page_tokens
        held = {page for each in running for page in (*each.pages, *each.spare_pages)}
        cached_pages = 0 if self._limits.private_pages else self.uncomputed(waiting).start // page_tokens
        shared = sum(
            self._pool.find(waiting.key(index, page_tokens)) in held for index in range(cached_pages)
        )
        return len(held) + ceil_div(len(waiting.tokens), page_tokens) - shared

    def stop_fetching(self) -> bool:
        """Frees the pages that waiting sequences hold, and returns whether there were any."""
        return self._tier is not None and self._tier.fetcher.end_all()

    def forget_waiting(self, sequence: Sequence) -> None:
        self._searches.pop(sequence.id, None)
        if self._tier:
            self._tier.fetcher.end(sequence.id)

    def publish(self, sequence: Sequence) -> None:
        """Enters a sequence's full pages in the prefix cache.

        That happens as soon as they are scheduled, so that copies of a prompt in one step share them.
        """
        for index in range(sequence.published_pages, self._full_pages(sequence)):
            self._pool.publish(sequence.pages[index], key := sequence.key(index, self._limits.page_tokens))
            sequence.published_pages = index + 1
            if self._tier and is_worth_writing(sequence.request):
                self._tier.spill.note(key, index)

    def free(self, sequence: Sequence) -> None:
        """Frees a sequence's pages. What it has computed stays in the prefix cache."""
        self.publish(sequence)
        if self._tier and is_worth_writing(sequence.request) and (keys := self._keys(sequence)):
            self._tier.spill.note_wanted(keys)
        self._release_pages(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Frees a failed sequence's pages and takes them out of the cache, as they may be why it failed."""
        keys = self._keys(sequence) + sequence.snapshot_keys
        self._pool.withdraw(keys)
        if self._tier:
            self._tier.spill.discard(keys)
        self._release_pages(sequence)

    def _release_pages(self, sequence: Sequence) -> None:
        if self._limits.private_pages:
            self._store.vacate(sequence.id)
        self._pool.drafted.update(sequence.pages[: sequence.drafted // self._limits.page_tokens])
        self._pool.release(sequence.spare_pages)
        self._pool.release(sequence.pages, sequence.continues_another)
        sequence.pages, sequence.spare_pages, sequence.found_pages = [], [], 0

    def _full_pages(self, sequence: Sequence) -> int:
        full_pages = min(sequence.computed, len(sequence.tokens)) // self._limits.page_tokens
        return full_pages if self._limits.prefix_caching else 0

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return [sequence.key(index, self._limits.page_tokens) for index in range(self._full_pages(sequence))]

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """Returns the key of the first page that a waiting sequence could reuse and has not found."""
        index, page_tokens = sequence.found_pages, self._limits.page_tokens
        can_reuse = self._limits.prefix_caching and index < sequence.reusable_tokens // page_tokens
        return sequence.key(index, page_tokens) if can_reuse else None

    def _is_cached(self, key: bytes, pages: int) -> bool:
        if self._pool.find(key) is not None and self._pool.find_all(part_keys(key, pages)):
            return True
        return self._tier is not None and self._tier.disk.has(key)

    def _match(self, sequence: Sequence, room_tokens: int) -> PrefixMatch:
        limits = self._limits
        most_pages = min(room_tokens // limits.page_tokens, self._pool.capacity_pages)
        has_room = ceil_div(len(sequence.tokens), limits.page_tokens) + limits.snapshot_pages <= most_pages
        circumstances = (sequence.found_pages, self.snapshots.taken, has_room)
        if (search := self._searches.get(sequence.id)) is None or search[0] != circumstances:
            match = find_prefix_match(sequence, limits, limits.snapshot_pages * has_room, self._is_cached)
            self._searches[sequence.id] = search = (circumstances, match)
        return search[1]

    def _locate(self, match: PrefixMatch) -> tuple[list[int], dict[bytes, int]]:
        """Returns the match's pages that the pool has, and the number of pages of each key that it lacks."""
        counts = dict.fromkeys(match.page_keys, 1)
        if match.snapshot_key:
            counts[match.snapshot_key] = self._limits.snapshot_pages
        found, missing = [], {}
        for key, count in counts.items():
            if pages := self._pool.find_all(part_keys(key, count)):
                found += pages
            else:
                missing[key] = count
        return found, missing

    def _start(
        self,
        sequence: Sequence,
        match: PrefixMatch,
        found: list[int],
        fresh: list[int],
        spare: list[int],
    ) -> Start:
        shared, snapshot = found[: len(match.page_keys)], found[len(match.page_keys) :]
        sequence.pages, sequence.spare_pages = shared + fresh, spare
        sequence.announced_pages, sequence.published_pages = 0, len(shared)
        sequence.computed = match.position
        sequence.disk_hit_tokens = match.tokens_owed_to(sequence.fetched_keys, self._limits.page_tokens)
        sequence.fetched_keys.clear()
        drafted_pages = len(list(takewhile(self._pool.drafted.__contains__, shared)))
        sequence.drafted = 0 if self._limits.draft_has_state else drafted_pages * self._limits.page_tokens
        sequence.snapshots_due = snapshot_positions(sequence, self._limits, match)
        self.snapshots.note_start(sequence, match.snapshot_key, snapshot)
        generated = tuple(sequence.tokens[len(sequence.request.prompt) :])
        return Start(sequence.id, sequence.request, generated, tuple(snapshot), tuple(spare))
