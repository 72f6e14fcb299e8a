"""Allocates and frees the KV pages of sequences, reusing the prefix cache in the pool and on the disk."""

from collections.abc import Collection
from itertools import takewhile
from typing import Literal

from mlxserve.core.kv_cache.disk.tier import DiskTier, is_worth_writing
from mlxserve.core.kv_cache.groups import PageGroups, Sizes
from mlxserve.core.kv_cache.page_pool import PagePool, part_keys
from mlxserve.core.kv_cache.prefix_match import PrefixMatch, find_prefix_match, snapshot_positions
from mlxserve.core.kv_cache.sliding import SlidingWindows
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

    def __init__(self, limits: SchedulerConfig, groups: PageGroups, store: PageStore) -> None:
        self._limits = limits
        self._groups = groups
        self._pool, self._tier, self._is_cached = groups.full.pool, groups.full.tier, groups.full.is_cached
        self._store = store
        self._windows = (
            SlidingWindows(limits.window, groups.windowed) if limits.window and groups.windowed else None
        )
        self.snapshots = Snapshots(limits, self._pool, store, self._tier)
        self._searches: dict[int, tuple[tuple[int, ...], PrefixMatch]] = {}
        """Each waiting sequence's last prefix match and what it depended on, as it asks at every step."""

    @property
    def is_fetching(self) -> bool:
        return any(tier.fetcher.is_busy for tier in self._groups.tiers)

    def uncomputed(self, sequence: Sequence) -> range:
        """Returns the positions that a sequence has yet to compute.

        For one that waits this is an estimate, since the pages found earlier may have been evicted.
        """
        if sequence.pages:
            return range(sequence.computed, len(sequence.tokens))
        while (key := self._reusable_key(sequence, sequence.found_pages)) and self._is_cached(key, 1):
            sequence.found_pages += 1
        return range(sequence.found_pages * self._limits.page_tokens, len(sequence.tokens))

    def follows_another(self, sequence: Sequence, running: Collection[Sequence], room_tokens: int) -> bool:
        """Tells whether a running sequence is about to compute the page or snapshot that this one needs."""
        page_tokens = self._limits.page_tokens
        end = self.uncomputed(sequence).start + page_tokens
        if self._limits.has_state:
            reached = self._match(sequence, room_tokens).position
            return any(self.snapshots.will_serve(other, sequence, reached) for other in running)
        index = sequence.found_pages
        if self._windows:  # pages beyond the last cached window must be computed again
            index = len(self._match(sequence, room_tokens).page_keys)
            end = (index + 1) * page_tokens
        key = self._reusable_key(sequence, index)
        return key is not None and any(
            other.computed < end <= len(other.tokens) and other.key(index, page_tokens) == key
            for other in running
        )

    def allocate(self, sequence: Sequence, room_tokens: int, allowed_pages: int) -> Start | Obstacle:
        """Allocates pages for all of a waiting sequence's tokens, or says why it must go on waiting.

        All are taken at once, so that no prefill starts which cannot end. Only a window's come later.
        """
        groups = self._groups
        if any(tier.fetcher.is_reading_for(sequence.id) for tier in groups.tiers):
            return "fetching from disk"
        for tier in groups.tiers:
            tier.fetcher.end(sequence.id)
        needed_pages = ceil_div(len(sequence.tokens), self._limits.page_tokens)
        # Spares the walk along its prefix at every step that it waits.
        if self._pool.used_pages + needed_pages - sequence.found_pages > self._pool.capacity_pages:
            return "no room"
        match = self._match(sequence, room_tokens)
        counts = dict.fromkeys(match.page_keys, 1)
        if match.snapshot_key:
            counts[match.snapshot_key] = self._limits.snapshot_pages
        located = [groups.full.locate(counts)]
        spare_count = (
            sum(map(self._pool.is_held, located[0].found[: len(match.page_keys)]))
            * self._limits.private_pages
        )
        totals = [needed_pages + bool(match.snapshot_key) * self._limits.snapshot_pages + spare_count]
        if windows := self._windows:
            located.append(windows.group.locate(dict.fromkeys(windows.keys_of(match), 1)))
            totals.append(windows.pages_at_start(sequence, match.position))
        by_group = list(zip(groups.all, located, strict=True))
        if any(group.is_being_read(each) for group, each in by_group):
            return "fetching from disk"
        wanted = [(each.found, total - len(each.found)) for each, total in zip(located, totals, strict=True)]
        if (held := groups.acquire(wanted, allowed_pages)) is None:
            return "no room"
        del self._searches[sequence.id]
        if not any(each.missing for each in located):
            if windows:
                windows.start(sequence, match, held[1])
            found, fresh = located[0].found, held[0][len(located[0].found) :]
            return self._start(sequence, match, found, fresh[spare_count:], fresh[:spare_count])
        if not all(group.is_cached(*item) for group, each in by_group for item in each.missing.items()):
            groups.release(held)  # it was evicted since the search
            return self.allocate(sequence, room_tokens, allowed_pages)
        for (group, each), pages in zip(by_group, held, strict=True):
            group.fetch(sequence.id, each, pages)
            sequence.fetched_keys.update(each.missing)
        return "fetching from disk"

    def extend(self, sequence: Sequence, end: int, allowed_pages: int) -> bool:
        """Allocates the pages that a sequence lacks to compute up to `end`. Returns whether it could."""
        counts = [max(ceil_div(end, self._limits.page_tokens) - len(sequence.pages), 0)]
        if self._windows:
            counts.append(self._windows.lacking_pages(sequence, end))
        if not any(counts):
            return True
        if (held := self._groups.acquire([((), count) for count in counts], allowed_pages)) is None:
            return False
        for table, pages in zip((sequence.pages, sequence.window_pages), held, strict=False):
            table += pages
        return True

    def slide_windows(self, running: Collection[Sequence]) -> None:
        if self._windows:
            for sequence in running:
                self.publish(sequence)
                self._windows.slide(sequence)

    def cover(self, sequence: Sequence, count: int, allowed_pages: int) -> int:
        """Allocates a chunk's window pages as far as they are free, and returns the length they allow."""
        window, group = self._limits.window, self._groups.windowed
        if not (window and group and self._windows):
            return count
        if lacking := self._windows.lacking_pages(sequence, sequence.computed + count):
            pool = group.pool
            pages = pool.acquire((), lacking) or pool.acquire(
                (), max(min(pool.allocated_pages - pool.used_pages, lacking), 0)
            )
            sequence.window_pages += pages or ()
            if owed := self._windows.lacking_pages(
                sequence, sequence.computed + min(count, window.chunk_tokens)
            ):
                self._groups.ask_for(Sizes(self._pool.used_pages, pool.used_pages + owed), allowed_pages)
        covered = min(count, len(sequence.window_pages) * window.page_tokens - sequence.computed)
        is_whole = self._limits.tower and self._limits.tower.whole_tiles and sequence.next_tile
        return 0 if is_whole and covered < count else covered

    def held_pages(self, sequences: Collection[Sequence]) -> int:
        """Returns the pages of a budget that these running sequences hold between them."""
        full = {page for each in sequences for page in (*each.pages, *each.spare_pages)}
        windows = {page for each in sequences for page in each.window_pages[each.window_start :]}
        return self._groups.total(Sizes(len(full), len(windows)))

    def pages_needed(self, waiting: Sequence, running: Collection[Sequence]) -> int:
        """Returns how large a pool a waiting sequence needs, if these are the only ones that run."""
        page_tokens = self._limits.page_tokens
        held = {page for each in running for page in each.pages}
        shares_pages = not (self._limits.private_pages or self._windows)
        cached_pages = self.uncomputed(waiting).start // page_tokens if shares_pages else 0
        shared = sum(
            self._pool.find(waiting.key(index, page_tokens)) in held for index in range(cached_pages)
        )
        return self.held_pages(running) + self._limits.pages_for(len(waiting.tokens)) - shared

    def stop_fetching(self) -> bool:
        """Frees the pages that waiting sequences hold, and returns whether there were any."""
        return sum(tier.fetcher.end_all() for tier in self._groups.tiers) > 0

    def forget_waiting(self, sequence: Sequence) -> None:
        self._searches.pop(sequence.id, None)
        for tier in self._groups.tiers:
            tier.fetcher.end(sequence.id)

    def publish(self, sequence: Sequence) -> None:
        """Enters a sequence's full pages in the prefix cache.

        That happens as soon as they are scheduled, so that copies of a prompt in one step share them.
        """
        for index in range(sequence.published_pages, self._full_pages(sequence)):
            self._pool.publish(sequence.pages[index], key := sequence.key(index, self._limits.page_tokens))
            sequence.published_pages = index + 1
            if self._tier and is_worth_writing(sequence.request):
                self._tier.spill.note(key, index)
        if self._windows:
            self._windows.publish(sequence, self._full_pages(sequence))

    def free(self, sequence: Sequence) -> None:
        """Frees a sequence's pages. What it has computed stays in the prefix cache."""
        self.publish(sequence)
        keys = self._keys(sequence) if self._tier and is_worth_writing(sequence.request) else []
        if self._tier and keys:
            self._tier.spill.note_wanted(keys)
        self._release_pages(sequence, keys)

    def discard(self, sequence: Sequence) -> None:
        """Frees a failed sequence's pages and takes them out of the cache, as they may be why it failed."""
        keys = self._keys(sequence) + sequence.snapshot_keys
        for group in self._groups.all:
            group.pool.withdraw(keys)
            if group.tier:
                group.tier.spill.discard(keys)
        self._release_pages(sequence, [])

    def _release_pages(self, sequence: Sequence, written_keys: list[bytes]) -> None:
        if self._windows:
            self._windows.free(sequence, written_keys)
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

    def _reusable_key(self, sequence: Sequence, index: int) -> bytes | None:
        """Returns the key of one of a waiting sequence's pages, if it could reuse that page."""
        page_tokens = self._limits.page_tokens
        can_reuse = self._limits.prefix_caching and index < sequence.reusable_tokens // page_tokens
        return sequence.key(index, page_tokens) if can_reuse else None

    def _match(self, sequence: Sequence, room_tokens: int) -> PrefixMatch:
        limits, windows = self._limits, self._windows
        most_pages = min(room_tokens // limits.page_tokens, self._pool.capacity_pages)
        has_room = ceil_div(len(sequence.tokens), limits.page_tokens) + limits.snapshot_pages <= most_pages
        additions = windows.prompt_pages_published if windows else self.snapshots.taken
        circumstances = (sequence.found_pages, additions, has_room)
        if (search := self._searches.get(sequence.id)) is None or search[0] != circumstances:
            match = find_prefix_match(sequence, limits, limits.snapshot_pages * has_room, self._is_cached)
            self._searches[sequence.id] = search = (
                circumstances,
                windows.resumable(match) if windows else match,
            )
        return search[1]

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
