"""Saves and restores what whole pages do not hold: a partial page, or a recurrent state.

These snapshots are kept in ordinary pages, so they are budgeted, evicted and written to disk like any others.
"""

from collections.abc import Iterable

from mlxserve.core.kv_cache.disk.tier import DiskTier, is_worth_writing
from mlxserve.core.kv_cache.page_pool import PagePool, part_keys
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.sequence import Sequence
from mlxserve.core.step import PageStore


class Snapshots:
    """Takes the snapshots of running sequences, and holds those that a step is about to restore."""

    def __init__(
        self, limits: SchedulerConfig, pool: PagePool, store: PageStore, tier: DiskTier | None
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._store = store
        self._tier = tier
        self._restoring: list[tuple[list[int], int]] = []
        """The snapshots that the next launch restores, each with the length of its sequence in pages."""
        self.taken = 0

    def note_start(self, sequence: Sequence, key: bytes | None, pages: list[int]) -> None:
        sequence.snapshot_keys, sequence.stored_tokens = [key] if key else [], 0
        if key:
            self._restoring.append((pages, len(sequence.pages)))
            if self._tier and self._tier.disk.has(key):
                sequence.stored_tokens = sequence.computed
                self._tier.spill.note_wanted([key], len(pages))

    def release_restored(self) -> None:
        """Releases the snapshots that were held for a step. Call this once that step has been launched."""
        for pages, depth_pages in self._restoring:
            self._release(pages, depth_pages, is_conversation=True)
        self._restoring.clear()

    def take_due(self, running: Iterable[Sequence]) -> None:
        for sequence in running:
            if sequence.snapshots_due and sequence.snapshots_due[-1] <= sequence.computed:
                sequence.snapshots_due.pop()
                self.take(sequence)

    def take(self, sequence: Sequence) -> None:
        """Takes a snapshot of where a sequence is now, if there is room. It is never worth a preemption."""
        limits, position = self._limits, sequence.computed
        is_of_use = limits.has_state or position % limits.page_tokens
        if not (limits.snapshot_pages and limits.prefix_caching and is_of_use):
            return
        key = sequence.snapshot_key(position, limits.page_tokens)
        keys = part_keys(key, limits.snapshot_pages)
        found = self._pool.find_all(keys)
        if (pages := self._pool.acquire(found, len(keys) - len(found))) is None:
            return
        if not found:
            self._store.reserve(self._pool.allocated_pages)
            self._store.save(sequence.id, pages)
            self._pool.publish_together(pages, keys)
            self.taken += 1
        self._release(pages, len(sequence.pages), sequence.continues_another)
        sequence.snapshot_keys.append(key)
        # To spare the SSD, one is written only if it saves at least a token for each of its pages.
        if (
            self._tier
            and is_worth_writing(sequence.request)
            and position - sequence.stored_tokens >= len(keys)
        ):
            sequence.stored_tokens = position
            self._tier.spill.note(key, position // limits.page_tokens, len(keys))

    def will_serve(self, running: Sequence, waiting: Sequence, reached: int) -> bool:
        """Tells whether `running` is about to leave a snapshot that takes `waiting` well beyond `reached`."""
        page_tokens = self._limits.page_tokens
        most = min(waiting.reusable_tokens, len(running.tokens))
        for position in reversed(running.snapshots_due):
            if reached + page_tokens <= position <= most:
                theirs = running.snapshot_key(position, page_tokens)
                return theirs == waiting.snapshot_key(position, page_tokens)
        return False

    def _release(self, pages: list[int], depth_pages: int, is_conversation: bool) -> None:
        # The page that bears its key is then evicted first, while all of it can still go to disk.
        self._pool.release(pages[::-1], is_conversation, depth_pages)
