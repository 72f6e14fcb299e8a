"""Publishes one process's needs in the ledger, and claims memory for it only where that is free.

The ledger has a member for each engine and each front process. A Tenant is that member's own side of it.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from mlxserve.core.errors import UserError
from mlxserve.core.memory.ledger import OUT_OF_DESCRIPTORS, Entry, Ledger, LedgerState, Membership
from mlxserve.core.memory.shares import (
    UNLIMITED_BYTES,
    Share,
    kv_room_bytes,
    reservable_bytes,
    share_of,
    spendable_bytes,
    uncommitted_bytes,
)
from mlxserve.core.units import format_size

logger = logging.getLogger(__name__)

# How long an entry that nobody can read stops others from growing. A live owner mends it sooner.
_UNREADABLE_SECONDS = 3
# Long enough for a process that is being restarted to have gone.
HOPELESS_SECONDS = 3
ANNOUNCE_WAIT_SECONDS = 1
# How long a load waits for reservations to end. Requests that wait for the same load may hold them.
_RESERVED_SECONDS = 20
SHARE_GRANTED = "Preparing to load"
"""The progress that an engine reports once the ledger counts its process."""
WAITING_FOR_MEMORY = "Waiting for memory"
"""The progress that it reports until then, while others hold what it needs."""


class Tenancy(Protocol):
    """How a running engine uses the ledger, whether it has one rank or several."""

    @property
    def entry(self) -> Entry: ...

    @property
    def snapshot(self) -> LedgerState: ...

    @property
    def share(self) -> Share: ...

    def update(self, **changes: Any) -> Share: ...

    def note_spare(self, spare_bytes: int) -> None: ...

    def grow_pool(self, least_units: int, most_units: int, unit_bytes: int) -> int: ...

    def reserve(self, size_bytes: int) -> bool: ...

    def ask_to_reserve(self, size_bytes: int) -> bool: ...

    def holdings(self) -> str: ...


class Tenant:
    """Keeps one process's entry and its view of the others. With no ledger it has the budget to itself."""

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
        self, size_bytes: int, floor_bytes: int, timeout_seconds: float, pause: Callable[[], None]
    ) -> None:
        """Repeat `hold_fixed` until it succeeds. Raise UserError if it cannot, or after the timeout."""
        began_at = hopeful_at = self._clock()
        has_announced = False
        while not self.hold_fixed(size_bytes, floor_bytes):
            now = self._clock()
            reserved_bytes = sum(entry.reserved_bytes for entry in self.snapshot.entries)
            returning_bytes = reserved_bytes if now - began_at < _RESERVED_SECONDS else 0
            if self.share.ceiling_bytes + returning_bytes >= floor_bytes:
                hopeful_at = now
            needs = f"This model needs {format_size(size_bytes + floor_bytes)}"
            if now - hopeful_at >= HOPELESS_SECONDS or now - began_at > timeout_seconds:
                why = "did not come free in time" if hopeful_at == now else "the others cannot give up"
                raise UserError(
                    f"{needs}, which {why}. {self.holdings()} Stop another model (`mlxserve ps` lists "
                    "them), use --quantize 4, or raise the limit."
                )
            if now - began_at >= ANNOUNCE_WAIT_SECONDS and not has_announced:
                has_announced = True
                logger.info("%s, and is waiting for it. %s", needs, self.holdings())
            pause()

    def reserve(self, size_bytes: int, lasting_bytes: int | None = 0) -> bool:
        """Set the reserved part of its fixed memory to this size if that is free, and return whether it was.

        Lowering always succeeds. `reservable_bytes` gives the rules, and the meaning of `lasting_bytes`.
        """
        more_bytes = size_bytes - self.entry.reserved_bytes
        holding = {"fixed_bytes": self.entry.fixed_bytes + more_bytes, "reserved_bytes": size_bytes}
        if more_bytes < 0:
            self.update(**holding, fixed_wanted_bytes=holding["fixed_bytes"])
        if more_bytes <= 0:
            return True
        if size_bytes > reservable_bytes(self.entry, self.snapshot, self._wall_clock(), lasting_bytes):
            return False
        return self._claim(is_reservation=True, **holding)

    def ask_to_reserve(self, size_bytes: int) -> bool:
        """Have pools shrink and idle models unload until `reserve` succeeds. Return False if they cannot.

        The request stands until it is met or another replaces it, so one who gives up must ask for 0.
        """
        is_possible = size_bytes <= reservable_bytes(self.entry, self.snapshot, self._wall_clock())
        more_bytes = max(size_bytes - self.entry.reserved_bytes, 0) if is_possible else 0
        self.update(fixed_wanted_bytes=self.entry.fixed_bytes + more_bytes, wants_reservation=True)
        return is_possible

    def note_spare(self, spare_bytes: int) -> None:
        """Record how much more memory other programs leave free just now, which may be negative."""
        self._affordable_bytes = self.snapshot.used_bytes + spare_bytes

    def grow_pool(self, least_units: int, most_units: int, unit_bytes: int) -> int:
        """Take as much as is free, or nothing if that is too little. Returns the pool's size in bytes."""
        units = min(most_units, (self.entry.pool_bytes + self.free_bytes) // unit_bytes)
        if units >= least_units and units * unit_bytes > self.entry.pool_bytes:
            self._claim(pool_bytes=units * unit_bytes)
        return self.entry.pool_bytes

    def leave(self) -> None:
        if self.membership:
            self.membership.leave()

    def holdings(self) -> str:
        """Say who holds what of the tighter of its budgets, and who set that limit."""
        budget = min(self.snapshot.budgets_of(self.entry), key=kv_room_bytes)
        parts = [
            f"{entry.name} (pid {entry.pid}{', suspended' if entry.id in budget.stopped else ''}) "
            f"holds {format_size(entry.held_bytes)}"
            for entry in sorted(budget.entries, key=lambda entry: -entry.held_bytes)
            if entry.held_bytes
        ]
        held = ", ".join(parts) or "none is held"
        if not budget.limit_bytes:
            return f"No model is loaded, so the limit is the device's own. Of that, {held}."
        source = limit_source(budget, is_servers_own=budget is not self.snapshot)
        return f"Of the budget of {format_size(budget.limit_bytes)}, {held}. That limit is {source}."

    def _claim(self, is_reservation: bool = False, **holding: Any) -> bool:
        """Take more memory if it is free, and return whether it was.

        It writes first and looks second. Of two that claim the same bytes, at least one then sees the other.
        """
        before, wanted = self.entry, replace(self.entry, **holding)
        # A claim that is bound to fail is not written, so that readers do not see it.
        self.snapshot = self._exchange()
        if not self._fits(wanted.held_bytes - before.held_bytes, is_reservation):
            return False
        self.entry = wanted
        self.snapshot = self._exchange()
        if self._fits(0, is_reservation):
            return True
        self.entry = before
        self.snapshot = self._exchange()
        return False

    @property
    def free_bytes(self) -> int:
        """What nobody holds, of the tighter of its budgets."""
        return min(spendable_bytes(each) - each.used_bytes for each in self.snapshot.budgets_of(self.entry))

    def _fits(self, more_bytes: int, is_reservation: bool) -> bool:
        now, unreadable = self._clock(), self.snapshot.unreadable
        self._unreadable_since = {id_: self._unreadable_since.get(id_, now) for id_ in unreadable}
        if any(now - since < _UNREADABLE_SECONDS for since in self._unreadable_since.values()):
            return False
        if is_reservation and more_bytes > min(map(uncommitted_bytes, self.snapshot.budgets_of(self.entry))):
            return False
        return more_bytes <= self.free_bytes

    def _could_all_live_with_limit(self, ledger: Ledger) -> bool:
        """Return whether what the others have loaded and admitted fits this member's limit.

        Until it does, the limit binds only this member: a start that fails must not end others' requests.
        """
        others = [entry for entry in ledger.read().entries if entry.id != self.entry.id]
        fixed_bytes = self.entry.fixed_wanted_bytes + sum(entry.fixed_bytes for entry in others)
        promised_bytes = max((entry.promised_bytes for entry in others), default=0)
        return fixed_bytes + promised_bytes <= spendable_bytes(LedgerState((self.entry,)))

    def _exchange(self) -> LedgerState:
        if self._ledger is None or self.membership is None:
            return LedgerState((self.entry,))
        self._limit_binds_others = self._limit_binds_others or self._could_all_live_with_limit(self._ledger)
        try:
            self.membership.write(
                self.entry if self._limit_binds_others else replace(self.entry, limit_bytes=0)
            )
            self._is_unwritable = False
        except OSError as error:
            if not self._is_unwritable and error.errno not in OUT_OF_DESCRIPTORS:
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


def limit_source(budget: LedgerState, is_servers_own: bool = False) -> str:
    """Name the flag and the server that set a budget's limit, or say that it is the device's own."""
    setters = [entry for entry in budget.entries if entry.limit_bytes == budget.limit_bytes]
    setter = min(setters, key=lambda entry: (not entry.limit_is_devices, entry.is_engine))
    if setter.limit_is_devices and not is_servers_own:
        return "the device's own"
    fronts = (e.name for e in budget.entries if e.server_pid == setter.server_pid and not e.is_engine)
    server = f"{next(fronts, setter.name)} (pid {setter.server_pid})"
    if is_servers_own:
        return f"set by --gpu-memory-utilization of {server}"
    # An engine of release 0.1.0 does not say where its limit comes from. Its front says if it has a flag.
    if setter.is_engine and not setter.least_pool_bytes:
        return f"that of {server}: its device's, or its --gpu-memory-utilization"
    return f"set by --memory-limit of {server}"
