"""Queues the waiting sequences, and decides whose turn it is for a place, for prefill time and for memory.

A place is one of the batch's `max_num_seqs`. Turns go round the clients. Within a client the lowest priority
goes first, and then turns go round its groups, each of which is one HTTP request. No step's work here grows
with the length of the queue.

A sequence is *blocked* when it is first in the line for memory. An *overtaker* is a short one that was
admitted meanwhile. A *debtor* is a running one whose client or group holds more than its share of
places.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, repeat

from mlxserve.core.request import Origin
from mlxserve.core.sequence import Sequence

GRACE_STEPS = 64
"""A sequence that is owed a place or memory waits this long for a reply to end before it preempts."""
# How far beyond a batch's worth the queue is searched for prompts that can overtake the blocked one.
_LOOKAHEAD_SEQUENCES = 64


@dataclass(eq=False, slots=True)
class _Group:
    """Holds the sequences of one HTTP request, which share one turn."""

    priority: int
    stamp: int
    """When it arrived, or when its last turn ended. No two stamps are equal."""
    running: int = 0
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    is_batch: bool = False
    """It has had several sequences at once."""

    def rank(self) -> tuple[int, int, int]:
        return self.priority, self.running, self.stamp


@dataclass(eq=False, slots=True)
class _Client:
    """Holds the sequences of one API key."""

    stamp: int
    running: list[Sequence] = field(default_factory=list)
    queue: list[_Group] = field(default_factory=list)
    """Its groups that have a sequence waiting, by rank."""
    has_yielded: bool = False
    """Another client has gone before it in the line for memory, which may happen only once."""
    has_run: bool = False
    stalled_seconds: float = 0

    @property
    def first(self) -> Sequence:
        return next(iter(self.queue[0].waiting))

    def in_turn(self, most: int) -> Iterator[Sequence]:
        """Yields its waiting sequences in the order of their turns, from at most `most` groups."""
        rounds = (
            zip(repeat(group.priority), count(group.running), repeat(group.stamp), group.waiting)
            for group in self.queue[:most]
        )
        return (sequence for *_, sequence in heapq.merge(*rounds))


@dataclass(slots=True)
class PrefillLine:
    """Holds sequences that are prefilled in order, and that share the round-robin turns of their groups.

    A group with several prompts has a line of its own. A client's single prompts have one between them, since
    prompts that were prefilled side by side would all end as late as the last.
    """

    sequences: list[Sequence] = field(default_factory=list)
    places: int = 0
    """How many of them may join the batch in this step."""


class _Ring:
    """Keeps a round-robin order. Whoever leads a step goes to the back, behind any new arrivals."""

    def __init__(self) -> None:
        self._order: list[Hashable] = []
        self.leader: Hashable = None

    def turn(self, present: Iterable[Hashable]) -> dict[Hashable, int]:
        """Moves the last leader to the back, and returns the position of each of those present."""
        members = dict.fromkeys(present)
        order = [*dict.fromkeys([*(each for each in self._order if each in members), *members])]
        self._order = sorted(order, key=lambda each: each == self.leader)
        self.leader = None
        return {each: position for position, each in enumerate(self._order)}

    def first_of(self, members: Iterable[Hashable]) -> Hashable:
        return next(filter(set(members).__contains__, self._order))


class RequestQueue:
    """Orders the waiting sequences fairly, and chooses which running sequence to preempt."""

    def __init__(self, places: int) -> None:
        self._places = places
        self.running: list[Sequence] = []
        """In order of admission."""
        self._clients: dict[str, _Client] = {}
        self._groups: dict[Origin, _Group] = {}
        self._stamps = count()
        self._upcoming_by_count: dict[int, list[Sequence]] = {}
        """The front of the queue, remembered until the queue changes."""
        self._blocked: list[_Client] = []
        """The line for memory: clients whose first sequence has found no room."""
        self._client_ring = _Ring()
        self._group_rings: dict[str, _Ring] = {}

    def add(self, sequence: Sequence) -> None:
        origin = sequence.request.origin
        if origin.client not in self._clients:
            self._clients[origin.client] = _Client(next(self._stamps))
            self._group_rings[origin.client] = _Ring()
        if origin in self._groups:
            self._groups[origin].is_batch = True
        else:
            self._groups[origin] = _Group(origin.priority, next(self._stamps))
        client, group = self._take_out(sequence)
        group.waiting[sequence] = None
        self._put_back(sequence, client, group)

    def admit(self, sequence: Sequence) -> None:
        blocked = self.blocked
        sequence.overtaken_id = blocked.id if blocked and blocked is not sequence else None
        sequence.owed_steps = 0
        if (client := self._client(sequence)) in self._blocked and client.first is sequence:
            self._unblock(client)
        client, group = self._take_out(sequence)
        del group.waiting[sequence]
        group.running += 1
        client.running.append(sequence)
        self.running.append(sequence)
        self._put_back(sequence, client, group)

    def requeue(self, sequence: Sequence, ends_turn: bool) -> None:
        """Queues a preempted sequence. It keeps its turn, unless it was preempted to let another in."""
        client, group = self._take_out(sequence)
        self._leave(sequence, client, group)
        group.waiting[sequence] = None
        group.waiting.move_to_end(sequence, last=ends_turn and sequence.overtaken_id is not None)
        if ends_turn:
            group.stamp = next(self._stamps)
        self._put_back(sequence, client, group)

    def remove(self, sequence: Sequence) -> None:
        client, group = self._take_out(sequence)
        if sequence in group.waiting:
            del group.waiting[sequence]
        else:
            self._leave(sequence, client, group)
            group.stamp = next(self._stamps)
        self._put_back(sequence, client, group)

    def next_up(self) -> list[Sequence]:
        """Returns a batch's worth of the queue. Whoever holds the fewest places gets the next one."""
        return self._upcoming(self._places)

    def lines(self, prefilling: list[Sequence], free_places: int, may_overtake: bool) -> list[PrefillLine]:
        """Returns who may prefill in this step, in order.

        `may_overtake` lets short ones overtake the blocked one.
        """
        waiting = self._admissible(may_overtake) if free_places else []
        sequences = prefilling + waiting
        lines: dict[Hashable, PrefillLine] = {}
        for sequence in sequences:
            lines.setdefault(self._line_key(sequence), PrefillLine()).sequences.append(sequence)
        for sequence in waiting[:free_places]:
            lines[self._line_key(sequence)].places += 1
        by_client = _by_client([each for line in lines.values() for each in line.sequences])
        ordered: dict[Hashable, PrefillLine] = {}
        for name in map(str, self._client_ring.turn(by_client)):
            own = {each.request.origin: self._line_key(each) for each in by_client[name]}
            positions = self._group_rings[name].turn(own)
            for origin in sorted(own, key=lambda origin: (origin.priority, positions[origin])):
                ordered.setdefault(own[origin], lines[own[origin]])
        return list(ordered.values())

    def note_leading(self, line: PrefillLine) -> None:
        """Notes the line that prefilled first in the step, which spends its client's and a group's turn."""
        origins = [each.request.origin for each in line.sequences]
        ring = self._group_rings[origins[0].client]
        self._client_ring.leader = origins[0].client
        ring.leader = ring.first_of(origins)

    @property
    def blocked(self) -> Sequence | None:
        """The sequence that is first in the line for memory."""
        return self._blocked[0].first if self._blocked else None

    def block(self, sequence: Sequence) -> None:
        """Notes that a sequence has found no room. If it is its client's first, it waits for memory."""
        client = self._client(sequence)
        if client.first is not sequence or client in self._blocked:
            return
        position = len(self._blocked)
        while position and sequence is self.next_up()[0] and not self._blocked[position - 1].has_yielded:
            position -= 1
            self._blocked[position].has_yielded = True
        self._blocked.insert(position, client)

    def overtakers(self) -> list[Sequence]:
        """Returns the running sequences that took room while the blocked one waited for more."""
        blocked = self.blocked
        return [each for each in self.running if each.overtaken_id == blocked.id] if blocked else []

    def victim(self) -> Sequence:
        """Returns the sequence to preempt: the youngest of whoever holds the most places.

        Between equal priorities the oldest is therefore the last, so some sequence always advances.
        """
        return self._victim_among(self.running)

    def overdue(self, blocked_by_overtakers: bool) -> Sequence | None:
        """Counts one more step of waiting, and returns a sequence that has waited out its grace.

        Its grace then starts again, so each waiting client causes preemptions at most once in `GRACE_STEPS`.
        """
        blocked, is_full = self.blocked, len(self.running) >= self._places
        for client in self._clients.values() if is_full else self._blocked[:1]:
            if not client.queue:
                continue
            sequence = client.first
            if sequence is blocked:
                is_owed = bool(
                    (blocked_by_overtakers and self.overtakers()) or self._debtor(sequence, self.running)
                )
            else:  # a place is of use to it only if it may overtake the blocked one
                can_enter = blocked is None or (not blocked_by_overtakers and _is_short(sequence, blocked))
                is_owed = can_enter and bool(self._debtor(sequence, self.running))
            sequence.owed_steps = sequence.owed_steps + 1 if is_owed else 0
            if sequence.owed_steps >= GRACE_STEPS:
                sequence.owed_steps = 0
                return sequence
        return None

    def preemptible_for(self, sequence: Sequence) -> list[Sequence]:
        """Returns who may be preempted for an overdue sequence, in order: its overtakers, then debtors."""
        victims = self.overtakers()[::-1] if sequence is self.blocked else []
        running = [each for each in self.running if each not in victims]
        while debtor := self._debtor(sequence, running):
            victims.append(debtor)
            running.remove(debtor)
        return victims

    def stalled(self, seconds: float, has_stepped: bool, timeout_seconds: float) -> list[Sequence]:
        """Counts `seconds` more, and returns the waiting sequences of clients that have stalled too long."""
        stalled: list[Sequence] = []
        for client in self._clients.values():
            has_advanced = has_stepped and (client.has_run or client.running)
            client.stalled_seconds = 0 if has_advanced else client.stalled_seconds + seconds
            client.has_run = False
            if client.stalled_seconds > timeout_seconds:
                stalled += (sequence for group in client.queue for sequence in group.waiting)
        return stalled

    def _client(self, sequence: Sequence) -> _Client:
        return self._clients[sequence.request.origin.client]

    def _group(self, sequence: Sequence) -> _Group:
        return self._groups[sequence.request.origin]

    def _line_key(self, sequence: Sequence) -> Hashable:
        origin, group = sequence.request.origin, self._group(sequence)
        return group if group.is_batch else (origin.client, origin.priority)

    def _admissible(self, may_overtake: bool) -> list[Sequence]:
        if (blocked := self.blocked) is None:
            return self.next_up()
        admissible = []
        for sequence in self._upcoming(self._places + _LOOKAHEAD_SEQUENCES * may_overtake):
            if may_overtake and _is_short(sequence, blocked):
                admissible.append(sequence)
            else:
                self.block(sequence)
        return admissible[: self._places]

    def _upcoming(self, most: int) -> list[Sequence]:
        if most not in self._upcoming_by_count:
            rounds = (
                zip(count(len(client.running)), repeat(client.stamp), client.in_turn(most))
                for client in self._clients.values()
            )
            self._upcoming_by_count[most] = [sequence for *_, sequence in islice(heapq.merge(*rounds), most)]
        return self._upcoming_by_count[most]

    def _victim_among(self, running: list[Sequence]) -> Sequence:
        by_client = _by_client(running).values()
        most = max(map(len, by_client))
        victims = {_victim_in(each)[0] for each in by_client if len(each) == most}
        return next(each for each in reversed(running) if each in victims)

    def _debtor(self, sequence: Sequence, running: list[Sequence]) -> Sequence | None:
        """Returns one of `running` that should give way to a waiting sequence.

        It takes a lead of two places, since with a lead of one the two would only swap roles.
        """
        origin, by_client = sequence.request.origin, _by_client(running)
        own = by_client.get(origin.client, [])
        if any(len(theirs) >= len(own) + 2 for theirs in by_client.values()):
            return self._victim_among(running)
        if not own:
            return None
        victim, rank = _victim_in(own)
        own_places = sum(each.request.origin == origin for each in own)
        return victim if rank >= (origin.priority, own_places + 2) else None

    def _take_out(self, sequence: Sequence) -> tuple[_Client, _Group]:
        """Takes its group out of the client's queue, so that the group's rank may change."""
        client, group = self._client(sequence), self._group(sequence)
        if group.waiting:
            del client.queue[bisect_left(client.queue, group.rank(), key=_Group.rank)]
        self._upcoming_by_count.clear()
        return client, group

    def _put_back(self, sequence: Sequence, client: _Client, group: _Group) -> None:
        """Undoes `_take_out`, and drops the group and the client if they have no sequence left."""
        origin = sequence.request.origin
        if group.waiting:
            insort(client.queue, group, key=_Group.rank)
        elif not group.running:
            del self._groups[origin]
        if not client.queue and client in self._blocked:
            self._unblock(client)
        if not (client.queue or client.running):
            del self._clients[origin.client], self._group_rings[origin.client]

    def _leave(self, sequence: Sequence, client: _Client, group: _Group) -> None:
        self.running.remove(sequence)
        client.running.remove(sequence)
        group.running -= 1
        client.stamp, client.has_run = next(self._stamps), True

    def _unblock(self, client: _Client) -> None:
        self._blocked.remove(client)
        client.has_yielded = False


def _is_short(sequence: Sequence, blocked: Sequence) -> bool:
    """Tells whether a sequence is short enough to overtake the one that waits for memory."""
    return 2 * len(sequence.tokens) <= len(blocked.tokens)


def _by_client(sequences: list[Sequence]) -> dict[str, list[Sequence]]:
    by_client: dict[str, list[Sequence]] = {}
    for sequence in sequences:
        by_client.setdefault(sequence.request.origin.client, []).append(sequence)
    return by_client


def _victim_in(running: list[Sequence]) -> tuple[Sequence, tuple[int, int]]:
    """Returns which of one client's sequences to preempt, with the priority and places of its group."""
    places = Counter(each.request.origin for each in running)
    ranked = ((each, (each.request.origin.priority, places[each.request.origin])) for each in running[::-1])
    return max(ranked, key=lambda pair: pair[1])
