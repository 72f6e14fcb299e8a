"""One process's dealings with the ledger: it says what it needs, and takes only what is really free."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from mlxserve.core.errors import UserError
from mlxserve.core.ledger import Entry, Ledger, Membership, Snapshot
from mlxserve.core.shares import UNLIMITED_BYTES, Share, share_of, spendable_bytes
from mlxserve.core.units import format_size

logger = logging.getLogger(__name__)

# How long an entry that nobody can read stops others from growing. A live owner mends it sooner.
_UNREADABLE_SECONDS = 3
# Long enough for a process that is being restarted to have gone.
HOPELESS_SECONDS = 3
ANNOUNCE_WAIT_SECONDS = 1


class Tenancy(Protocol):
    """What a running engine asks of its tenant, or of the tenants of all its ranks."""

    @property
    def entry(self) -> Entry: ...

    @property
    def snapshot(self) -> Snapshot: ...

    @property
    def share(self) -> Share: ...

    def update(self, **changes: Any) -> Share: ...

    def note_spare(self, spare_bytes: int) -> None: ...

    def grow_pool(self, least_units: int, most_units: int, unit_bytes: int) -> int: ...

    def holdings(self) -> str: ...


class Tenant:
    """With no ledger, or one that cannot be written, it has the budget to itself."""

    def __init__(
        self,
        ledger: Ledger | None,
        entry: Entry,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        """`clock` counts only time awake, for timeouts. `wall_clock` dates a need for other processes."""
        self.membership = Membership(ledger) if ledger else None
        self.entry = replace(entry, id=self.membership.id if self.membership else "alone")
        self._affordable_bytes = UNLIMITED_BYTES
        self._ledger = ledger
        self._clock, self._wall_clock = clock, wall_clock
        self._unreadable_since: dict[str, float] = {}
        self._is_unwritable = self._limit_binds_others = False
        self.snapshot = self._exchange()
        self.share = share_of(self.entry, self.snapshot)

    def update(self, **changes: Any) -> Share:
        """Publish new needs or smaller holdings, and look at the others. Call it every second or so."""
        self.entry = replace(self.entry, **changes)
        self.snapshot = self._exchange()
        self.share = share_of(self.entry, self.snapshot, self._affordable_bytes)
        return self.share

    def hold_fixed(self, size_bytes: int, floor_bytes: int = 0) -> bool:
        """Ask for this much fixed memory, with room for a pool of `floor_bytes`. Repeat until it is True."""
        is_held = size_bytes <= self.entry.fixed_bytes
        if not is_held:
            since = self.entry.since or self._wall_clock()
            share = self.update(fixed_wanted_bytes=size_bytes, floor_bytes=floor_bytes, since=since)
            is_held = share.has_turn and self._claim(fixed_bytes=size_bytes)
        if is_held:
            self.update(fixed_bytes=size_bytes, fixed_wanted_bytes=size_bytes)
        return is_held

    def wait_for_fixed(
        self, size_bytes: int, floor_bytes: int, patience_seconds: float, pause: Callable[[], None]
    ) -> None:
        """`hold_fixed`, for as long as there is hope. Raises UserError otherwise."""
        began_at = hopeful_at = self._clock()
        has_announced = False
        while not self.hold_fixed(size_bytes, floor_bytes):
            now = self._clock()
            if self.share.ceiling_bytes >= floor_bytes:
                hopeful_at = now
            needs = f"This model needs {format_size(size_bytes + floor_bytes)}"
            if now - hopeful_at >= HOPELESS_SECONDS or now - began_at > patience_seconds:
                why = "did not come free in time" if hopeful_at == now else "the others cannot give up"
                raise UserError(
                    f"{needs}, which {why}. {self.holdings()} Stop another model (`mlxserve ps` lists "
                    "them), use --quantize 4, or raise the lowest --memory-limit."
                )
            if now - began_at >= ANNOUNCE_WAIT_SECONDS and not has_announced:
                has_announced = True
                logger.info("%s, and is waiting for it. %s", needs, self.holdings())
            pause()

    def note_spare(self, spare_bytes: int) -> None:
        """How much more memory other programs leave free just now. May be negative."""
        self._affordable_bytes = self.snapshot.used_bytes + spare_bytes

    def grow_pool(self, least_units: int, most_units: int, unit_bytes: int) -> int:
        """Take as much as is free, or nothing if that is too little. Returns the pool's size in bytes."""
        free_bytes = spendable_bytes(self.snapshot) - self.snapshot.used_bytes
        units = min(most_units, (self.entry.pool_bytes + free_bytes) // unit_bytes)
        if units >= least_units and units * unit_bytes > self.entry.pool_bytes:
            self._claim(pool_bytes=units * unit_bytes)
        return self.entry.pool_bytes

    def leave(self) -> None:
        if self.membership:
            self.membership.leave()

    def holdings(self) -> str:
        """Who holds what, for a message."""
        parts = [
            f"{entry.name} (pid {entry.pid}{', suspended' if entry.id in self.snapshot.stopped else ''}) "
            f"holds {format_size(entry.held_bytes)}"
            for entry in sorted(self.snapshot.entries, key=lambda entry: -entry.held_bytes)
            if entry.held_bytes
        ]
        held = ", ".join(parts) or "none is held"
        return f"Of the budget of {format_size(self.snapshot.limit_bytes)}, {held}."

    def _claim(self, **holding: Any) -> bool:
        """Write first and look second. Of two that claim the same bytes, at least one then sees the other."""
        before, wanted = self.entry, replace(self.entry, **holding)
        # A claim that is bound to fail is not written, so that readers do not see it.
        self.snapshot = self._exchange()
        if not self._fits(self.snapshot, wanted.held_bytes - before.held_bytes):
            return False
        self.entry = wanted
        self.snapshot = self._exchange()
        if self._fits(self.snapshot):
            return True
        self.entry = before
        self.snapshot = self._exchange()
        return False

    def _fits(self, snapshot: Snapshot, more_bytes: int = 0) -> bool:
        now = self._clock()
        self._unreadable_since = {id_: self._unreadable_since.get(id_, now) for id_ in snapshot.unreadable}
        if any(now - since < _UNREADABLE_SECONDS for since in self._unreadable_since.values()):
            return False
        return snapshot.used_bytes + more_bytes <= spendable_bytes(snapshot)

    def _could_all_live_with_limit(self, ledger: Ledger) -> bool:
        """Until they can, it binds only this member: a start that fails must not end others' requests."""
        others = [entry for entry in ledger.read().entries if entry.id != self.entry.id]
        fixed_bytes = self.entry.fixed_wanted_bytes + sum(entry.fixed_bytes for entry in others)
        promised_bytes = max((entry.promised_bytes for entry in others), default=0)
        return fixed_bytes + promised_bytes <= spendable_bytes(Snapshot((self.entry,)))

    def _exchange(self) -> Snapshot:
        if self._ledger is None or self.membership is None:
            return Snapshot((self.entry,))
        self._limit_binds_others = self._limit_binds_others or self._could_all_live_with_limit(self._ledger)
        try:
            self.membership.write(
                self.entry if self._limit_binds_others else replace(self.entry, limit_bytes=0)
            )
            self._is_unwritable = False
        except OSError as error:
            if not self._is_unwritable:
                logger.warning(
                    "Cannot write to %s (%s), so other servers do not see this one's memory. Mend that "
                    "folder, or set MLXSERVE_HOME to another.",
                    self._ledger.folder,
                    error.strerror,
                )
            self._is_unwritable = True
        snapshot = self._ledger.read()
        others = (entry for entry in snapshot.entries if entry.id != self.entry.id)
        return replace(
            snapshot, entries=(self.entry, *others), unreadable=snapshot.unreadable - {self.entry.id}
        )
