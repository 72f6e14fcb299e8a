"""Each rank is a member of its own machine's ledger, and the pool is what all of them may hold."""

from dataclasses import replace
from typing import Any

from mlxserve import system
from mlxserve.core.memory.elastic import spare_bytes
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.memory.shares import Share
from mlxserve.core.memory.tenant import Tenant
from mlxserve.runtime.ranks.messages import Allowance, Grow, Grown, Needs, WorkerLoaded
from mlxserve.runtime.ranks.worker_group import WorkerGroup
from mlxserve.sizing.footprint import Footprint


def measured_footprint(estimate: Footprint, loaded: WorkerLoaded, scratch_bytes: int) -> Footprint:
    """Returns a worker's footprint. The estimates are what `plan` shows, so only more replaces them."""
    return replace(
        estimate,
        weights_bytes=max(estimate.weights_bytes, loaded.weights_bytes),
        scratch_bytes=max(estimate.scratch_bytes, scratch_bytes),
        engine_process_bytes=max(estimate.engine_process_bytes, loaded.process_bytes),
    )


class GroupTenant:
    """Acts as rank 0's tenant in the ledger, with the share of whichever rank has least."""

    def __init__(self, own: Tenant, workers: WorkerGroup, page_bytes: int) -> None:
        self._own = own
        self._workers = workers
        self._page_bytes = page_bytes
        self._allowances: dict[int, Allowance] = {}
        self.share = self.update()

    @property
    def entry(self) -> Entry:
        return self._own.entry

    @property
    def snapshot(self) -> LedgerState:
        return self._own.snapshot

    def note_spare(self, spare_bytes: int) -> None:
        self._own.note_spare(spare_bytes)

    def reserve(self, size_bytes: int) -> bool:
        return self._own.reserve(size_bytes)

    def ask_to_reserve(self, size_bytes: int) -> bool:
        return self._own.ask_to_reserve(size_bytes)

    def update(self, **changes: Any) -> Share:
        entry, page_bytes = replace(self.entry, **changes), self._page_bytes
        sizes = (entry.pool_bytes, entry.floor_bytes, entry.demand_bytes, entry.promised_bytes)
        pool, floor, demand, promised = (size // page_bytes for size in sizes)
        self._workers.tell(
            Needs(pool, floor, demand, promised, entry.lendable_bytes // page_bytes, entry.since)
        )
        self._own.update(**changes)
        own = _allowance(self._own, page_bytes, len(self._workers.ranks.beside(0)))
        self._allowances = {0: own} | self._workers.answers(Allowance)
        every = self._allowances.values()
        self.share = Share(
            has_turn=self._own.share.has_turn,
            pool_bytes=min(each.pool for each in every) * page_bytes,
            room_bytes=min(each.room for each in every) * page_bytes,
            ceiling_bytes=min(each.ceiling for each in every) * page_bytes,
            must_unload=any(each.must_unload for each in every),
        )
        return self.share

    def grow_pool(self, least_units: int, most_units: int, unit_bytes: int) -> int:
        held_pages = self.entry.pool_bytes // unit_bytes
        pages = self._own.grow_pool(least_units, most_units, unit_bytes) // unit_bytes
        if pages > held_pages:
            self._workers.tell(Grow(least_units, pages))
            granted = min(each.pages for each in self._workers.answers(Grown).values())
            if granted < pages:  # the others give back what the tightest cannot match
                self.update(pool_bytes=granted * unit_bytes)
        return self.entry.pool_bytes

    def holdings(self) -> str:
        rank = min(self._allowances, key=lambda rank: self._allowances[rank].room)
        return f"The tightest is {self._workers.ranks.label(rank)}. {self._allowances[rank].holdings}"


class WorkerTenant:
    """Enters rank 0's needs in a worker's own ledger, and answers with the worker's share."""

    def __init__(self, own: Tenant, page_bytes: int, ranks_here: int) -> None:
        self._own = own
        self._page_bytes = page_bytes
        self._ranks_here = ranks_here
        self._read_system_stats = system.SystemStatsReader()

    def publish(self, needs: Needs) -> Allowance:
        self._own.note_spare(spare_bytes(self._read_system_stats()))
        self._own.update(
            pool_bytes=needs.pool * self._page_bytes,
            floor_bytes=needs.floor * self._page_bytes,
            demand_bytes=needs.demand * self._page_bytes,
            promised_bytes=needs.promised * self._page_bytes,
            lendable_bytes=needs.lendable * self._page_bytes,
            since=needs.since,
        )
        return _allowance(self._own, self._page_bytes, self._ranks_here)

    def grow(self, order: Grow) -> Grown:
        return Grown(
            self._own.grow_pool(order.least_pages, order.most_pages, self._page_bytes) // self._page_bytes
        )


def _allowance(tenant: Tenant, page_bytes: int, ranks_here: int) -> Allowance:
    """Returns a rank's share in pages. Its room is divided, since ranks beside it need as much."""
    share = tenant.share
    return Allowance(
        pool=share.pool_bytes // page_bytes,
        room=share.room_bytes // ranks_here // page_bytes,
        ceiling=share.ceiling_bytes // ranks_here // page_bytes,
        must_unload=share.must_unload,
        holdings=tenant.holdings(),
    )
