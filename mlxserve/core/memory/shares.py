"""Divides the budget. Every member works this out for itself, from the same ledger.

1. Processes, weights, scratch and reservations come off the top.
2. Oldest need first, each member gets the least that lets it advance. One for which that is not left
   waits its turn. The member with the oldest need therefore always advances, and nobody starves.
3. The rest is split evenly, as far as each has demand for it.
4. What still remains may hold cached prefixes.

An admitted request is promised the pool for its longest possible reply, which may be all the room. A load
never gives memory back, so it leaves the whole promise. A reservation does, and few replies become that long,
so it leaves only the committed part, which is needed soon.

A server with a limit of its own divides that among its members by the same rules, and each gets the lesser.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.memory.ledger import Entry, LedgerState

UNLIMITED_BYTES = 1 << 62


@dataclass(frozen=True)
class Share:
    """What one member may hold just now."""

    has_turn: bool
    """Whether its fixed memory and its floor are granted, though others may have yet to give them up."""
    pool_bytes: int
    """The most pool that it may hold."""
    room_bytes: int
    """The pool that it could have if the others gave up theirs."""
    ceiling_bytes: int
    """The same, if those that may unload did so too. Negative if it cannot even load."""
    must_unload: bool


def spendable_bytes(snapshot: LedgerState) -> int:
    limit_bytes = snapshot.limit_bytes
    return limit_bytes - headroom_bytes(limit_bytes) if limit_bytes else UNLIMITED_BYTES


def share_of(member: Entry, snapshot: LedgerState, affordable_bytes: int = UNLIMITED_BYTES) -> Share:
    """`affordable_bytes` is what other programs leave for all members. It limits everything but floors."""
    entries = {entry.id: entry for entry in snapshot.entries}
    own_share = None
    for server_pid in {entry.server_pid for entry in snapshot.entries if entry.server_limit_bytes}:
        server = snapshot.of_server(server_pid) or LedgerState()
        for entry in server.entries:
            share = _share_of(entry, server, UNLIMITED_BYTES)
            entries[entry.id] = _within(entries[entry.id], share)
            own_share = share if entry.id == member.id else own_share
    share = _share_of(member, replace(snapshot, entries=tuple(entries.values())), affordable_bytes)
    if own_share is None:
        return share
    return replace(
        share,
        has_turn=share.has_turn and own_share.has_turn,
        pool_bytes=min(share.pool_bytes, own_share.pool_bytes),
        room_bytes=min(share.room_bytes, own_share.room_bytes),
        ceiling_bytes=min(share.ceiling_bytes, own_share.ceiling_bytes),
        must_unload=share.must_unload or own_share.must_unload,
    )


def _within(entry: Entry, share: Share) -> Entry:
    """Lower an entry's needs to what its server's own limit allows, so that others can have the rest."""
    return replace(
        entry,
        fixed_wanted_bytes=entry.fixed_wanted_bytes if share.has_turn else entry.fixed_bytes,
        floor_bytes=entry.floor_bytes if share.has_turn else 0,
        demand_bytes=min(entry.demand_bytes, share.pool_bytes),
    )


def reservable_bytes(
    member: Entry, snapshot: LedgerState, since: float, lasting_bytes: int | None = 0
) -> int:
    """Return the most that a member could reserve once pools had shrunk and on-demand models unloaded.

    Reservations leave what is committed to admitted requests, and the pool of an ordinary request. Beyond
    `lasting_bytes` they take at most half of the room for KV, since the requests that hold them have yet to
    run. None stands for a model that is about to load, which has no such cap but leaves whole promises.
    A model with a need older than `since` stays.
    """
    # A request may be for any of its server's models, so the largest of them keeps its place.
    own = [entry for entry in snapshot.entries if entry.server_pid == member.server_pid and entry.unloadable]
    largest = [] if lasting_bytes is None else sorted(own, key=lambda entry: entry.fixed_bytes)[-1:]
    kept = {member.id, *(entry.id for entry in largest), *snapshot.stopped}
    most = []
    for budget in snapshot.budgets_of(member):
        staying = [e for e in budget.entries if e.id in kept or not e.unloadable or 0 < e.since <= since]
        awake = [entry for entry in staying if entry.id not in budget.stopped]
        room = spendable_bytes(budget) + member.reserved_bytes
        room -= sum(
            entry.held_bytes if entry.id in budget.stopped else entry.fixed_bytes for entry in staying
        )
        needs = (e.promised_bytes if lasting_bytes is None else e.committed_bytes for e in awake)
        most.append(room - max([0, *needs, *(entry.least_pool_bytes for entry in awake)]))
        if lasting_bytes is not None:
            most.append((room + lasting_bytes) // 2)
    return min(most)


def at_rest(snapshot: LedgerState) -> LedgerState:
    """Return the members as they would be with no request, no reservation and no suspended process."""
    entries = (
        replace(
            entry,
            fixed_bytes=entry.fixed_bytes - entry.reserved_bytes,
            fixed_wanted_bytes=0,
            reserved_bytes=0,
            promised_bytes=0,
            lendable_bytes=0,
            since=0,
        )
        for entry in snapshot.entries
    )
    return LedgerState(tuple(entries))


def uncommitted_bytes(snapshot: LedgerState) -> int:
    """Return the room for KV that is left beside what the longest admitted request needs soon."""
    awake = (entry for entry in snapshot.entries if entry.id not in snapshot.stopped)
    return kv_room_bytes(snapshot) - max((entry.committed_bytes for entry in awake), default=0)


def kv_room_bytes(snapshot: LedgerState) -> int:
    return spendable_bytes(snapshot) - sum(entry.fixed_bytes for entry in snapshot.entries)


def _share_of(member: Entry, snapshot: LedgerState, affordable_bytes: int) -> Share:
    # Members without a need come last.
    awake = [entry for entry in snapshot.entries if entry.id not in snapshot.stopped]
    awake.sort(key=lambda entry: (not entry.since, entry.since, entry.id))
    room = spendable_bytes(snapshot) - sum(e.held_bytes for e in snapshot.entries if e.id in snapshot.stopped)

    staying = _staying(awake, room)
    floors, left = _grant_turns([e for e in awake if e.fixed_bytes or e.id in staying], room)
    left = min(left, affordable_bytes - (spendable_bytes(snapshot) - left))
    pools = _fill(floors, {e.id: e.demand_bytes for e in awake if e.id in floors}, max(left, 0))
    left -= sum(pools.values()) - sum(floors.values())
    # A member that waits its turn keeps its cache only from what nobody else can use.
    targets = {entry.id: entry.pool_bytes for entry in awake} | {member.id: UNLIMITED_BYTES}
    pools = _fill(dict.fromkeys(targets, 0) | pools, targets, max(left, 0))

    others = [
        entry for entry in awake if entry.id != member.id and (entry.fixed_bytes or entry.id in staying)
    ]
    room -= _size(member)
    return Share(
        has_turn=member.id in floors,
        pool_bytes=pools[member.id],
        room_bytes=room - sum(map(_size, others)),
        ceiling_bytes=room - sum(entry.fixed_bytes for entry in others if not entry.unloadable),
        must_unload=member.unloadable and member.id not in staying,
    )


def _size(entry: Entry) -> int:
    return max(entry.fixed_bytes, entry.fixed_wanted_bytes)


def _grant_turns(by_age: Sequence[Entry], room: int) -> tuple[dict[str, int], int]:
    """Return the floor of each member that has its turn, and the room that is left."""
    left = room - sum(entry.fixed_bytes for entry in by_age)
    for_loads = left - max((entry.promised_bytes for entry in by_age), default=0)
    for_reservations = left - max((entry.committed_bytes for entry in by_age), default=0)
    floors = {}
    for entry in by_age:
        growth = _size(entry) - entry.fixed_bytes
        # Its oldest request cannot begin until a model unloads, so a turn would only hold up the others.
        if not growth and entry.floor_bytes > entry.promised_bytes:
            continue
        most_growth = for_reservations if entry.wants_reservation else for_loads
        if growth and (growth > most_growth or growth + entry.floor_bytes > left):
            if not entry.promised_bytes:
                continue
            growth = 0  # its admitted requests carry on in what it has
        if growth + entry.floor_bytes <= left or not growth + entry.floor_bytes:
            floors[entry.id] = entry.floor_bytes
            left -= growth + entry.floor_bytes
            for_loads -= growth
            for_reservations -= growth
    return floors, left


def _staying(by_age: Sequence[Entry], room: int) -> set[str]:
    """Return who would be loaded if every member that may unload had to earn its place anew."""
    staying = {entry.id for entry in by_age if entry.fixed_bytes and not entry.unloadable}
    left = room - sum(_size(entry) for entry in by_age if entry.id in staying)
    # Members that stay can take turns with one pool's worth of memory, so only the largest need counts.
    pool_bytes = 0
    # No model unloads to make up for what reservations have borrowed, until a reply needs it.
    unborrowed_bytes = room - sum(_size(e) if e.wants_reservation else e.fixed_bytes for e in by_age)
    for entry in by_age:
        size = 0 if entry.id in staying else _size(entry)
        if size + pool_bytes <= left:
            staying.add(entry.id)
            left -= size
            # One whose own need does not fit yet stays and waits: unloading it would help nobody.
            promised_bytes = max(entry.committed_bytes, min(entry.promised_bytes, unborrowed_bytes))
            if (needed_bytes := max(entry.floor_bytes, promised_bytes)) <= left:
                pool_bytes = max(pool_bytes, needed_bytes)
    return staying


def _fill(levels: Mapping[str, int], targets: Mapping[str, int], amount: int) -> dict[str, int]:
    """Raise the lowest levels first, each no further than its target, by `amount` in all."""

    def at(height: int) -> dict[str, int]:
        return {member: max(level, min(height, targets.get(member, 0))) for member, level in levels.items()}

    total = sum(levels.values()) + amount
    low, high = 0, total
    while low < high:
        height = (low + high + 1) // 2
        low, high = (height, high) if sum(at(height).values()) <= total else (low, height - 1)
    return at(low)
