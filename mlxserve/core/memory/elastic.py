"""Resizes an engine's KV pool with its share of the budget, and ends requests that cannot get memory."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.disk.disk import Disk
from mlxserve.core.kv_cache.disk.tier import POLL_SECONDS, DiskTier, close_tiers
from mlxserve.core.kv_cache.manager import forget
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.memory.shares import UNLIMITED_BYTES
from mlxserve.core.memory.tenant import ANNOUNCE_WAIT_SECONDS, HOPELESS_SECONDS, Tenancy
from mlxserve.core.memory.thrash_detector import SystemStats, ThrashDetector, size_class
from mlxserve.core.request import Request
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import EngineEvent, Scheduler
from mlxserve.core.sequence import Sequence
from mlxserve.core.settings import SharingSettings
from mlxserve.core.status import EngineStats
from mlxserve.core.step import Runner, Step
from mlxserve.core.units import MIB, ceil_div, format_size

logger = logging.getLogger(__name__)

REST_TOKENS = 2048
_PREFIX_CACHE_FLOOR_TOKENS = 16384
_CACHE_FLOOR_SNAPSHOTS = 16
# How often the ledger is consulted.
_WORKING_SECONDS, _BLOCKED_SECONDS, _IDLE_SECONDS = 0.25, 0.05, 1
_WARM_SECONDS, _WARM_INTERVAL_SECONDS = 120, 0.5
_SYSTEM_STATS_SECONDS = 2
_SPARE_PAGES_SECONDS = 10
# A resize copies the pool, so needs are stated with some slack, and a shrink goes a little further.
_SLACK = 1.25
# This long before a reply needs their memory, idle models unload and reservations stop borrowing it.
_NOTICE_TOKENS = 256
# How long a reply waits for reservations to give back what they borrowed of its promise.
_BORROWED_SECONDS = 60
# A longer gap between two turns of the loop was a suspension, which the monotonic clock may count.
_LONGEST_TURN_SECONDS, _LONGEST_TURN_SHARE = 2, 0.25
_LEFT_TO_OTHER_PROGRAMS_BYTES = 512 * MIB
_MEMORY_ADVICE = "Try again later, or stop another model."


def spare_bytes(system_stats: SystemStats) -> int:
    """Return how much more memory may be taken without crowding other programs."""
    # macOS still reports gigabytes as available while it compresses and swaps.
    available_bytes = (
        UNLIMITED_BYTES if system_stats.available_bytes is None else system_stats.available_bytes
    )
    size_bytes = available_bytes - _LEFT_TO_OTHER_PROGRAMS_BYTES
    return min(size_bytes, 0) if system_stats.under_pressure else size_bytes


@dataclass(frozen=True)
class EngineDeps:
    """What an engine uses of its surroundings. The simulation replaces each of these."""

    tenant: Tenancy
    sharing: SharingSettings = field(default_factory=SharingSettings)
    read_system_stats: Callable[[], SystemStats] = SystemStats
    clock: Callable[[], float] = time.monotonic
    """Stops while the machine sleeps, though not while the process is suspended."""
    wall_clock: Callable[[], float] = time.time
    """Orders the needs in the ledger, which other processes read."""
    disk: Disk | None = None
    window_disk: Disk | None = None
    release_freed_memory: Callable[[], None] = lambda: None
    keep_warm: Callable[[], None] | None = None
    """Gives the device a little work, so that it does not slow down during an agent's pause."""


class ElasticEngine:
    """Wraps an Engine, and between its steps publishes its needs in the ledger and resizes its pool."""

    def __init__(
        self,
        runner: Runner,
        limits: SchedulerConfig,
        capacity_pages: int,
        page_bytes: int,
        deps: EngineDeps,
    ) -> None:
        """`page_bytes` is what a page is charged. The tenant already holds its fixed memory."""
        self._limits = limits
        self._page_bytes = page_bytes
        self._deps = deps
        self._tenant = deps.tenant
        self._thrash_detector = ThrashDetector()
        cache_floor_pages = _PREFIX_CACHE_FLOOR_TOKENS // limits.page_tokens
        cache_floor_pages += _CACHE_FLOOR_SNAPSHOTS * limits.snapshot_pages
        pool = PagePool(capacity_pages, 0, cache_floor_pages, self._claim)
        tier = DiskTier(deps.disk, pool, runner.store) if deps.disk else None
        self._scheduler = Scheduler(limits, pool, runner.store, tier, runner.window_store, deps.window_disk)
        self._groups, self._tiers = self._scheduler.groups, self._scheduler.groups.tiers
        self._rest_pages = min(ceil_div(REST_TOKENS, limits.page_tokens), capacity_pages)
        self._engine = Engine(self._scheduler, runner, self._note_step)
        self._turned_at = self._worked_at = self._began_at = deps.clock()
        self._awake_seconds = self._stepped_at = self._reviewed_at = 0.0
        """Time awake, which serves every timeout, and two moments in it."""
        self._has_stepped = False
        """Since the last review."""
        self._longest_tokens = 0
        """No sequence that has yet to begin is longer."""
        self._next_review_at = self._next_system_stats_at = 0.0
        self._oldest: Sequence | None = None
        self._hopeless_since: float | None = None
        self._is_blocked = self._has_announced_wait = self._is_at_rest = False
        self._has_announced_pressure = False
        self.must_unload = False
        """Set once it should exit. It has then begun none of its open requests."""

    @property
    def busy(self) -> bool:
        return self._engine.busy

    @property
    def pause_seconds(self) -> float:
        """How long to wait for messages before the next `advance`."""
        if self.busy and not self._is_blocked:
            return 0
        if self._awaits_disk:
            return POLL_SECONDS
        if self.busy:
            return _BLOCKED_SECONDS
        return _WARM_INTERVAL_SECONDS if self._keeps_warm else _IDLE_SECONDS

    @property
    def _keeps_warm(self) -> bool:
        is_pausing = not self.busy and self._deps.clock() - self._worked_at < _WARM_SECONDS
        return is_pausing and self._deps.keep_warm is not None

    @property
    def _awaits_disk(self) -> bool:
        return any(tier.is_awaited for tier in self._tiers)

    @property
    def _still_seconds(self) -> float:
        return self._awake_seconds - self._stepped_at

    def add(self, request_id: int, request: Request, arrived_at: float | None = None) -> None:
        if not self.busy:
            self._turned_at, self._stepped_at = self._deps.clock(), self._awake_seconds
        arrived_at = self._deps.wall_clock() if arrived_at is None else arrived_at
        self._engine.add(request_id, request, arrived_at, queued_at=self._awake_seconds)
        self._longest_tokens = max(self._longest_tokens, len(request.prompt) + len(request.generated))
        self._next_review_at = 0

    def cancel(self, request_id: int) -> None:
        self._engine.cancel(request_id)

    def forget(self, keys: Collection[bytes]) -> None:
        """Take these pages and snapshots out of the prefix cache, but for those that are in use."""
        for group in self._groups.all:
            forget(keys, self._limits, group.pool, group.tier)

    def watch(self, before_launch: Callable[[list[Step]], None]) -> None:
        self._engine.before_launch = before_launch

    def stats(self) -> EngineStats:
        if not self._tiers:
            return self._engine.stats()
        return replace(
            self._engine.stats(),
            disk_read_bytes_total=sum(tier.fetcher.read_bytes for tier in self._tiers),
            disk_written_bytes_total=sum(tier.disk.written_bytes for tier in self._tiers),
        )

    def prefilled(self) -> dict[int, int]:
        """Return how far each prompt in the batch has been read, for those that are not done."""
        running = self._scheduler.queue.running
        return {each.id: each.computed for each in running if each.computed < len(each.request.prompt)}

    def close(self) -> None:
        close_tiers(self._tiers)

    def advance(self) -> list[EngineEvent]:
        now = self._deps.clock()
        longest = min(_LONGEST_TURN_SECONDS, _LONGEST_TURN_SHARE * self._deps.sharing.queue_seconds)
        self._awake_seconds += min(now - self._turned_at, longest)
        self._turned_at = now
        is_due = now >= self._next_review_at
        events = self._review(now) if is_due or self.pause_seconds > POLL_SECONDS else []
        for tier in self._tiers:
            if tier.work(is_idle=not self.busy or self._is_blocked):
                self._stepped_at = self._awake_seconds
        self._began_at = self._deps.clock()
        events += self._engine.advance()
        self._is_blocked = not self._engine.made_progress
        if self._engine.made_progress:
            self._stepped_at, self._worked_at = self._awake_seconds, self._deps.clock()
            self._has_stepped, self._has_announced_wait = True, False
        elif self._deps.keep_warm and self._keeps_warm:
            self._deps.keep_warm()
        return events

    def _pages(self, tokens: float) -> int:
        return min(self._limits.pages_for(int(tokens)), self._groups.capacity_pages)

    def _tokens(self, size_bytes: int) -> int:
        return self._limits.tokens_within(max(size_bytes, 0) // self._page_bytes)

    def _review(self, now: float) -> list[EngineEvent]:
        self._next_review_at = now + _WORKING_SECONDS
        if now >= self._next_system_stats_at:
            self._next_system_stats_at = now + _SYSTEM_STATS_SECONDS
            self._note_system_stats(self._deps.read_system_stats(), now)
        self._publish_needs()
        share = self._tenant.share
        self._scheduler.admissible_tokens = 0 if share.must_unload else self._tokens(share.room_bytes)
        self._scheduler.allowed_pages = min(self._allowed_pages(now), self._groups.capacity_pages)
        self._set_final_lengths()
        events = self._give_up() + self._shrink(now)
        self._note_rest()
        self.must_unload = share.must_unload and not self._scheduler.begun
        is_waiting = self._scheduler.queue.blocked and self._still_seconds >= ANNOUNCE_WAIT_SECONDS
        if is_waiting and not self._has_announced_wait:
            self._has_announced_wait = True
            logger.info("Requests are waiting for memory. %s", self._tenant.holdings())
        return events

    def _note_rest(self) -> None:
        """Trim the allocator when work ends. It keeps what copies of pages took, which work would retake."""
        was_at_rest, self._is_at_rest = self._is_at_rest, not (self.busy or self._awaits_disk)
        if self._is_at_rest and not was_at_rest:
            self._deps.release_freed_memory()

    def _note_system_stats(self, system_stats: SystemStats, now: float) -> None:
        # The system shows no sign of a GPU that another engine keeps busy.
        others = (entry for entry in self._tenant.snapshot.entries if entry.id != self._tenant.entry.id)
        is_busy = system_stats.cores_busy or any(entry.demand_bytes for entry in others)
        self._thrash_detector.note_system_stats(replace(system_stats, cores_busy=is_busy), now)
        self._tenant.note_spare(spare_bytes(system_stats))
        if not system_stats.under_pressure:
            self._has_announced_pressure = False
        elif self.stats().waiting and not self._has_announced_pressure:
            self._has_announced_pressure = True
            logger.warning(
                "The system is short of memory, so the KV pool does not grow and requests may run one at a "
                "time. Close other programs to run more at once."
            )

    def _set_final_lengths(self) -> None:
        """Set how long each reply may become. It may count on the memory of idle on-demand models."""
        share, snapshot = self._tenant.share, self._tenant.snapshot
        idle_bytes = sum(
            entry.fixed_bytes
            for entry in snapshot.entries
            if entry.unloadable
            and not entry.since
            and entry.id not in {self._tenant.entry.id, *snapshot.stopped}
        )
        ceiling_tokens = self._tokens(share.ceiling_bytes)
        attainable_tokens = min(self._tokens(share.room_bytes + idle_bytes), ceiling_tokens)
        self._scheduler.attainable_tokens = max(attainable_tokens, self._scheduler.admissible_tokens)
        for sequence in self._scheduler.begun:
            length = max(min(sequence.final_length, ceiling_tokens), attainable_tokens)
            length = max(length, sequence.promised_length, len(sequence.tokens) + 1)
            sequence.final_length = min(length, sequence.wanted_length)

    def _publish_needs(self) -> None:
        """Write the pool that the engine needs at least, could use now, and has promised to a reply."""
        share, queue, begun = self._tenant.share, self._scheduler.queue, self._scheduler.begun
        room_tokens, page_tokens = self._tokens(share.room_bytes), self._limits.page_tokens
        waiting = [*dict.fromkeys([queue.blocked, *queue.next_up()] if queue.blocked else queue.next_up())]
        waiting = [each for each in waiting if each.has_begun or not share.must_unload]
        batch = [*queue.running, *waiting][: self._limits.max_num_seqs]
        for sequence in begun:
            length = max(sequence.promised_length, len(sequence.tokens) + _NOTICE_TOKENS)
            sequence.promised_length = min(length, sequence.final_length)

        def promised(sequence: Sequence) -> int:
            return sequence.promised_length or min(sequence.final_length, room_tokens)

        def committed(sequence: Sequence) -> int:
            return min(promised(sequence), len(sequence.tokens) + _NOTICE_TOKENS)

        def soon(sequence: Sequence) -> int:
            needed = len(sequence.tokens) + 1
            if sequence.has_begun and needed > self._tokens(share.ceiling_bytes):
                # The engine keeps its turn and its pool, so that the requests which hold the rest can end.
                needed = room_tokens
            ahead = min(needed * _SLACK + page_tokens, promised(sequence))
            beside = (self._limits.snapshot_pages + len(sequence.spare_pages)) * page_tokens
            return self._pages(max(needed, min(ahead + beside, room_tokens)))

        leading = [*begun, *waiting[: len(queue.overtakers()) == len(queue.running)]]
        promised_pages = self._pages(max(map(promised, [*begun, *batch]), default=0))
        committed_pages = self._pages(max(map(committed, [*begun, *batch]), default=0))
        lendable_pages = promised_pages - committed_pages
        floor_pages = max(map(soon, leading), default=0)
        # A floor above the promise says that no turn would help. Pages for a snapshot must not say that.
        if floor_pages <= self._pages(room_tokens):
            promised_pages = max(promised_pages, floor_pages)
        self._tenant.update(
            floor_bytes=floor_pages * self._page_bytes,
            demand_bytes=min(sum(map(soon, batch)), self._groups.capacity_pages) * self._page_bytes,
            promised_bytes=promised_pages * self._page_bytes,
            lendable_bytes=lendable_pages * self._page_bytes,
            since=self._seniority(),
        )

    def _seniority(self) -> float:
        """Return when its oldest request became the oldest, so that a long queue buys no extra turns."""
        oldest = next(iter(self._scheduler.sequences), None)
        if oldest is None:
            since = 0.0
        elif self._oldest is None or self._tenant.entry.unloadable:
            # A model that would have to load again keeps its place for all its older requests.
            since = oldest.arrived_at
        else:
            since = self._tenant.entry.since if oldest is self._oldest else self._deps.wall_clock()
        self._oldest = oldest
        return since

    def _allowed_pages(self, now: float) -> int:
        pages = self._tenant.share.pool_bytes // self._page_bytes
        if (cap_pages := self._thrash_detector.cap_pages(now)) is not None:
            pages = min(pages, max(cap_pages, self._tenant.entry.floor_bytes // self._page_bytes))
        return pages

    def _claim(self, least_pages: int, most_pages: int) -> int:
        most_pages = min(max(most_pages, self._rest_pages), self._allowed_pages(self._deps.clock()))
        held_bytes = self._tenant.grow_pool(least_pages, most_pages, self._page_bytes)
        return held_bytes // self._page_bytes

    def _shrink(self, now: float) -> list[EngineEvent]:
        held_pages = self._groups.allocated_pages
        pages = self._allowed_pages(now)
        if pages < held_pages:
            needed_pages = self._tenant.entry.demand_bytes // self._page_bytes
            pages = min(pages, max(int(held_pages / _SLACK), needed_pages))
        if not self.busy:
            pages = min(pages, self._idle_pages(now - self._worked_at))
        if pages >= held_pages:
            return []
        events = self._engine.shrink(pages)
        self._tenant.update(pool_bytes=pages * self._page_bytes)
        return events

    def _idle_pages(self, idle_seconds: float) -> int:
        """Return an idle pool's size. The prefix cache stays a while, as agents pause between turns."""
        if idle_seconds >= self._deps.sharing.kv_idle_seconds:
            return self._rest_pages
        kept_pages = max(self._rest_pages, self._groups.cached_pages)
        if idle_seconds >= _SPARE_PAGES_SECONDS and kept_pages * _SLACK < self._groups.allocated_pages:
            return kept_pages
        return self._groups.allocated_pages

    def _give_up(self) -> list[EngineEvent]:
        """End the requests that have waited too long, or for which there can be no room."""
        reasons = self._timed_out() | self._hopeless()
        return [self._scheduler.refuse(sequence.id, reason) for sequence, reason in reasons.items()]

    def _timed_out(self) -> dict[Sequence, str]:
        """Return the requests that are past --queue-timeout, each with its message.

        A request waits as long as its client advances, and one that has begun as long as anyone does.
        """
        now, timeout, queue = self._awake_seconds, self._deps.sharing.queue_seconds, self._scheduler.queue
        stalled = queue.stalled(now - self._reviewed_at, self._has_stepped, timeout)
        self._reviewed_at, self._has_stepped = now, False
        late = [each for each in stalled if not each.has_begun and now - each.queued_at > timeout]
        if self._still_seconds > timeout:
            late += self._scheduler.begun
        if not late:
            return {}
        if queue.blocked or not queue.running:
            cause = f"It was waiting for memory. {self._tenant.holdings()} {_MEMORY_ADVICE}"
        elif len(queue.running) >= self._limits.max_num_seqs:
            cause = (
                f"Other clients' replies held every place in the batch ({len(queue.running)}). "
                "Try again later, or raise --max-num-seqs."
            )
        else:
            cause = "Other clients' prompts were being read. Try again later."
        return dict.fromkeys(
            late, f"This request's turn did not come within {timeout:g} s (--queue-timeout). {cause}"
        )

    def _hopeless(self) -> dict[Sequence, str]:
        """Return the requests that cannot fit beside the other models, each with its message."""
        ceiling_tokens = self._tokens(self._tenant.share.ceiling_bytes)
        suspects = self._scheduler.begun
        if self._longest_tokens >= ceiling_tokens:
            suspects = self._scheduler.sequences
            self._longest_tokens = max((len(each.tokens) for each in suspects), default=0)
        too_long = [each for each in suspects if len(each.tokens) >= ceiling_tokens]
        if not too_long or self._hopeless_since is None:
            self._hopeless_since = self._awake_seconds if too_long else None
            return {}
        if (waited_seconds := self._awake_seconds - self._hopeless_since) < HOPELESS_SECONDS:
            return {}
        suspect_count = len(too_long)
        if waited_seconds < _BORROWED_SECONDS:
            reserved_bytes = sum(entry.reserved_bytes for entry in self._tenant.snapshot.entries)
            returned_tokens = self._tokens(self._tenant.share.ceiling_bytes + reserved_bytes)
            too_long = [e for e in too_long if not e.has_begun or len(e.tokens) >= returned_tokens]
        if len(too_long) == suspect_count:  # a retry gets a wait of its own
            self._hopeless_since = None
        return {
            each: f"This request needs memory for {len(each.tokens) + 1:,} tokens, and beside the other "
            f"models there is room for {ceiling_tokens:,}. {self._tenant.holdings()} {_MEMORY_ADVICE}"
            for each in too_long
        }

    def _note_step(self, step: Step, launched: Step) -> None:
        # Overlapping steps share the time that passed, which says little unless they are alike.
        if size_class(step) != size_class(launched):
            return
        now = self._deps.clock()
        if collapse := self._thrash_detector.note_step(step, now - self._began_at, now):
            self._next_review_at = 0
            before, after = (
                pages * self._page_bytes for pages in (step.pool_pages, self._allowed_pages(now))
            )
            logger.warning(
                "%s: shrinking the KV pool from %s to %s.",
                collapse,
                format_size(before),
                format_size(min(before, after)),
            )
