"""Tracks the memory that the front process may reserve for requests, and its entry in the ledger.

    entry = the process at rest + a standing allowance + what was claimed for larger reservations

Reservations that fit the present room cause no ledger traffic. What the process really holds beyond them
counts as its size at rest, and returns to the budget when it is freed.

Running replies grow into a part of the headroom first. Where memory sets the context, a reply's KV may need
all of the room, and what the front keeps of that reply must not take any of it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mlxserve.core.memory.budget import ALLOWANCE_BYTES, headroom_bytes
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.memory.shares import (
    UNLIMITED_BYTES,
    at_rest,
    reservable_bytes,
    share_of,
    uncommitted_bytes,
)
from mlxserve.core.memory.tenant import HOPELESS_SECONDS, Tenant
from mlxserve.core.units import MIB, ceil_div, format_size

MARGIN_BYTES = ALLOWANCE_BYTES // 2
"""What large reservations leave free for small ones. The allowance never shrinks below it."""
_CLAIM_STEP_BYTES = 4 * MIB
_FRESH_SECONDS = 0.05
_TRIM_SECONDS = 5
# A server is healthy while this share of an engine's least pool is left, which is about 256 tokens.
_ORDINARY_SHARE = 1 / 8
_REPLIES_SHARE_OF_HEADROOM = 1 / 8


@dataclass(frozen=True)
class Need:
    """The room that all reservations together would need, if one more were granted."""

    size_bytes: int
    lasting_bytes: int | None = 0
    """The part that caches and tokenizers hold. None if the need is that of a model about to load."""
    since: float = 0
    """When the need arose, in seconds since 1970."""


def _overdraft_bytes(limit_bytes: int) -> int:
    return int(headroom_bytes(limit_bytes) * _REPLIES_SHARE_OF_HEADROOM)


class FixedRoom:
    """Room of a constant size, for an app that has no ledger."""

    def __init__(self, size_bytes: int = UNLIMITED_BYTES) -> None:
        self.size_bytes = size_bytes
        self.held_bytes = self.lasting_bytes = 0
        """What all reservations hold, and the part of it that outlives requests."""
        self.grown_bytes = 0
        """The part that replies have reserved while they ran."""
        self.overdraft_bytes = _overdraft_bytes(0)
        """How much of that the headroom covers."""
        self.lock = threading.RLock()
        """Guards these sizes. It is never held while the ledger is read or written."""
        self.drop_caches: Callable[[], None] = lambda: None

    @property
    def charged_bytes(self) -> int:
        """What the reservations take of the room."""
        return self.held_bytes - min(self.grown_bytes, self.overdraft_bytes)

    def claim(self, need: Need) -> bool:
        """Grow to meet the need if the memory is free, and return whether it is met."""
        return need.size_bytes <= self.size_bytes

    def most_bytes(self, need: Need) -> int:
        """Return the size that it could have once pools had shrunk and idle models unloaded."""
        return self.size_bytes

    def most_bytes_ever(self, need: Need) -> int:
        """Return the size that it could have if no request were running."""
        return self.size_bytes

    def ask(self, asker: object, need: Need | None) -> None:
        """Have the engines make room for the asker's need, until it withdraws that with None."""

    def holdings(self) -> str:
        return f"--memory-limit leaves {format_size(self.size_bytes)} for all requests."

    def problem(self) -> str | None:
        """Say why an ordinary request cannot be served, if memory is the reason."""
        return None


class LedgerRoom(FixedRoom):
    """Room that is claimed from the ledger. `claim` and `review` use files, and so belong in a thread."""

    def __init__(
        self,
        tenant: Tenant,
        read_resident_bytes: Callable[[], int],
        release_freed_memory: Callable[[], None],
        machine_bytes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`machine_bytes` stands in for the limit until an engine has said what the device allows."""
        super().__init__(ALLOWANCE_BYTES)
        self._tenant = tenant
        self._read_resident_bytes = read_resident_bytes
        self._release_freed_memory = release_freed_memory
        self._machine_bytes = machine_bytes
        self._clock = clock
        self._ledger_lock = threading.Lock()
        self._allowance_bytes = ALLOWANCE_BYTES
        self._rest_bytes = self._bare_bytes = self._healthy_bytes = 0
        self._next_trim_at = 0.0
        self._needs: dict[object, Need] = {}
        self._models: dict[str, Entry] = {}
        self._problem: str | None = None
        self._over_since: float | None = None
        self._published_at = float("-inf")

    def claim(self, need: Need) -> bool:
        with self._ledger_lock:
            if need.size_bytes > self.size_bytes and self._clock() - self._published_at >= _FRESH_SECONDS:
                self._publish()
            return self._claim(need)

    def most_bytes(self, need: Need) -> int:
        return self._most_bytes(self._tenant.snapshot, need)

    def most_bytes_ever(self, need: Need) -> int:
        return self._most_bytes(at_rest(self._tenant.snapshot), need)

    def ask(self, asker: object, need: Need | None) -> None:
        with self.lock:
            if need:
                self._needs[asker] = need
            else:
                self._needs.pop(asker, None)

    def holdings(self) -> str:
        return self._tenant.holdings()

    def problem(self) -> str | None:
        return self._problem

    def review(self) -> bool:
        """Bring the entry in line with what the process holds. Call it every second or so.

        Returns whether the process's own growth has left a model without room, so that it should shrink.
        """
        self._measure()
        with self._ledger_lock:
            self._publish()
            self._resize()
            self._publish()
            # Caches and running replies grow without waiting, so their room is claimed ahead.
            self._claim(Need(self._useful_bytes(), self.lasting_bytes))
            self._problem, lacking_bytes = self._find_problem()
            own_bytes = self._tenant.entry.fixed_bytes - self._tenant.entry.reserved_bytes
            if not self._problem:
                self._healthy_bytes = own_bytes
        # Where a neighbour took the room, dropping caches would hurt the other models and mend nothing.
        has_outgrown = 0 < lacking_bytes <= own_bytes - self._healthy_bytes
        if has_outgrown or self._caches_are_in_the_way():
            self.drop_caches()
        return has_outgrown

    def _most_bytes(self, snapshot: LedgerState, need: Need) -> int:
        entry = snapshot.entries[0]  # a tenant's own comes first
        if not snapshot.limit_bytes:
            snapshot = replace(snapshot, entries=(*snapshot.entries, Entry(limit_bytes=self._machine_bytes)))
        return self._allowance_bytes + max(
            reservable_bytes(entry, snapshot, need.since, need.lasting_bytes), 0
        )

    def _claim(self, need: Need) -> bool:
        if need.size_bytes <= self.size_bytes:
            return True
        stepped_bytes = ceil_div(need.size_bytes, _CLAIM_STEP_BYTES) * _CLAIM_STEP_BYTES
        for size_bytes in (stepped_bytes, need.size_bytes):
            is_free = size_bytes - self.size_bytes <= self._tenant.free_bytes
            is_possible = is_free and size_bytes <= self.most_bytes(need)
            if is_possible and self._tenant.reserve(size_bytes - self._allowance_bytes, need.lasting_bytes):
                self.size_bytes = size_bytes
                return True
        return False

    def _useful_bytes(self) -> int:
        return max(self.lasting_bytes + self._allowance_bytes, self.charged_bytes + MARGIN_BYTES)

    def _measure(self) -> None:
        """Work out the size at rest: all that is resident and that no reservation accounts for."""
        is_idle = self.held_bytes == self.lasting_bytes
        resident_bytes = self._read_resident_bytes()
        is_over = resident_bytes > self._rest_bytes + self.held_bytes
        is_lowered = self.size_bytes > self._useful_bytes() + _CLAIM_STEP_BYTES
        # Freed memory stays resident, and would look like the size at rest, until the allocator is trimmed.
        if is_over or is_lowered or self._problem or self._clock() >= self._next_trim_at:
            self._next_trim_at = self._clock() + _TRIM_SECONDS
            self._release_freed_memory()
            resident_bytes = self._read_resident_bytes()
        if not resident_bytes:  # it cannot be read just now
            return
        resident_bytes = ceil_div(resident_bytes, MIB) * MIB
        # A reservation need not be resident, so no reading beside one proves a size below the bare one.
        self._bare_bytes = min(self._bare_bytes, resident_bytes) if self.held_bytes else resident_bytes
        least_bytes = self._bare_bytes if is_idle else min(self._rest_bytes, resident_bytes)
        self._rest_bytes = max(least_bytes, resident_bytes - self.held_bytes)

    def _resize(self) -> None:
        """Give back unused room. The allowance gives way where an engine would otherwise lack its pool."""
        entry = self._tenant.entry
        budgets = self._tenant.snapshot.budgets_of(entry)
        limits = [budget.limit_bytes for budget in budgets]
        spares = [ceiling - model.least_pool_bytes for model, ceiling in self._ceilings()]
        spare_bytes = min(*spares, *(uncommitted_bytes(each) for each in budgets), UNLIMITED_BYTES)
        affordable_bytes = entry.fixed_bytes - entry.reserved_bytes + spare_bytes - self._rest_bytes
        with self.lock:
            self.overdraft_bytes = _overdraft_bytes(min(filter(None, limits), default=0))
            reserved_bytes = self.size_bytes - self._allowance_bytes
            self._allowance_bytes = min(max(affordable_bytes, MARGIN_BYTES), ALLOWANCE_BYTES)
            size_bytes = self._allowance_bytes + reserved_bytes
            if not self._needs:
                size_bytes = min(size_bytes, self._useful_bytes())
            in_use_bytes = min(self.charged_bytes, self.size_bytes)
            self.size_bytes = max(size_bytes, self._allowance_bytes, in_use_bytes)

    def _publish(self) -> None:
        """Write what it holds, and what it asks for. It asks only for what can be granted."""
        now, entry = self._clock(), self._tenant.entry
        own_bytes = self._rest_bytes + self._allowance_bytes
        reserved_bytes = self.size_bytes - self._allowance_bytes
        fixed_bytes = wanted_bytes = own_bytes + reserved_bytes
        if fixed_bytes - entry.fixed_bytes <= max(self._tenant.free_bytes, 0):
            self._over_since = None
        elif self._over_since is None:
            self._over_since = now
        # Pools get a moment to shrink first. After that the entry says what is held, whether it fits or not.
        if self._over_since is not None and now - self._over_since < HOPELESS_SECONDS:
            fixed_bytes = entry.fixed_bytes
        with self.lock:
            needs = list(self._needs.values())
        needs = [need for need in needs if self.size_bytes < need.size_bytes <= self.most_bytes(need)]
        wanted_bytes = max([wanted_bytes, *(self._rest_bytes + need.size_bytes for need in needs)])
        self._tenant.update(
            fixed_bytes=fixed_bytes,
            reserved_bytes=reserved_bytes,
            fixed_wanted_bytes=wanted_bytes,
            wants_reservation=True,
            since=min((need.since for need in needs), default=0),
        )
        self._published_at = now

    def _ceilings(self) -> Iterator[tuple[Entry, int]]:
        """Yield each model that this server has loaded so far, with the most KV that it could now have."""
        snapshot, front = self._tenant.snapshot, self._tenant.entry
        engines = {e.name: e for e in snapshot.entries if e.is_engine and e.server_pid == front.server_pid}
        loaded = (
            e for e in engines.values() if e.least_pool_bytes and 0 < e.fixed_wanted_bytes <= e.fixed_bytes
        )
        self._models |= {entry.name: entry for entry in loaded}
        # Reservations are load, and end by themselves.
        entries = [
            calm if entry.id not in snapshot.stopped else entry
            for entry, calm in zip(snapshot.entries, at_rest(snapshot).entries, strict=True)
        ]
        for name, model in self._models.items():
            if model.id not in snapshot.stopped and (model.unloadable or name in engines):
                [calm] = at_rest(LedgerState((model,))).entries
                others = (entry for entry in entries if entry.id != engines.get(name, model).id)
                yield model, share_of(calm, replace(snapshot, entries=(calm, *others))).ceiling_bytes

    def _find_problem(self) -> tuple[str | None, int]:
        """Return why a model cannot serve an ordinary request, and how many bytes it lacks."""
        loaded = {entry.id for entry in self._tenant.snapshot.entries}
        for model, ceiling_bytes in self._ceilings():
            needed_bytes = int(model.least_pool_bytes * (_ORDINARY_SHARE if model.id in loaded else 1))
            if ceiling_bytes < needed_bytes:
                problem = f"{model.name} has no memory for an ordinary request. {self.holdings()}"
                return problem, needed_bytes - ceiling_bytes
        return None, 0

    def _caches_are_in_the_way(self) -> bool:
        """Return whether a prompt, a reply or a load, of any server, would fit but for this one's caches."""
        snapshot = self._tenant.snapshot
        cached_bytes = min(self.lasting_bytes, self._tenant.entry.reserved_bytes)
        waiting = (e for e in snapshot.entries if e.floor_bytes and e.since and e.id not in snapshot.stopped)
        lacks = (max(e.floor_bytes, e.committed_bytes) - share_of(e, snapshot).ceiling_bytes for e in waiting)
        return any(0 < lacking_bytes <= cached_bytes for lacking_bytes in lacks)
