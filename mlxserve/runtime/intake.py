"""Takes requests in. One with a grammar joins the engine once that has memory and is compiled."""

import math
import time
from array import array
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from mlxserve import system
from mlxserve.core import wire
from mlxserve.core.memory.elastic import ElasticEngine
from mlxserve.core.memory.shares import at_rest, reservable_bytes
from mlxserve.core.memory.tenant import HOPELESS_SECONDS, Tenancy
from mlxserve.core.request import Failure, Origin, Output
from mlxserve.core.scheduler.scheduler import EngineEvent
from mlxserve.core.status import EngineStats
from mlxserve.core.units import MIB, ceil_div, format_size
from mlxserve.runtime.sampling.grammar import FORMAT_FAULT, Grammar, Grammars

# Large grammars have a thread of their own, so that they hold up no small one.
_LARGE_CHARS = 1 << 14
_SMALL_THREADS, _LARGE_THREADS = 3, 1
# How many requests may pass one whose grammar waits for memory.
_MOST_PASSES = 16
_COMPILING_SECONDS, _REVIEW_SECONDS, _LONGEST_TURN_SECONDS = 0.005, 0.05, 1
_INDEX_IDLE_SECONDS = 60


@dataclass(frozen=True)
class GrammarLimits:
    """What an engine's grammars may hold, and how long they may wait."""

    room_bytes: int
    """The part of the engine's fixed memory that is theirs. More is reserved in the ledger."""
    has_standing_index: bool
    most_compiled: int
    queue_seconds: float


@dataclass(eq=False)
class _GuidedRequest:
    """An open request that has a grammar."""

    add: wire.Add
    grammar: Grammar
    since: float
    """When it or its client last advanced, in time awake."""
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    """What it has generated since it joined the engine."""
    passes: int = 0
    least_bytes: int = 0

    @property
    def origin(self) -> Origin:
        return self.add.request.origin


class Intake:
    """Hands requests to the engine, and books and compiles their grammars first.

    Requests wait here with only their grammar's text. The client that holds the fewest grammars is next.
    If grammars outgrow what can be reserved, the latest leaves the engine, and later goes on where it was.
    """

    def __init__(
        self,
        engine: ElasticEngine,
        grammars: Grammars | None,
        tenant: Tenancy,
        limits: GrammarLimits,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engine, self._any_grammars, self._tenant, self._limits = engine, grammars, tenant, limits
        self._clock = clock
        self._threads = ThreadPoolExecutor(_SMALL_THREADS + _LARGE_THREADS, "grammar")
        self._waiting: dict[int, _GuidedRequest] = {}
        self._admitted: dict[int, _GuidedRequest] = {}
        self._held: dict[Grammar, dict[int, _GuidedRequest]] = {}
        """The grammars that have memory, oldest first, each with its admitted requests."""
        self._compiling: dict[Grammar, Future[None]] = {}
        self._served: dict[str | int, float] = {}
        """When each client and each HTTP request that still waits was last admitted."""
        self._index_bytes = self._reserved_bytes = 0
        self._is_asking = False
        self._turned_at = clock()
        self._awake_seconds = self._review_at = self._held_at = self._covered_at = 0.0

    @property
    def _grammars(self) -> Grammars:
        assert self._any_grammars is not None, "the front sends no grammar to a model that does not generate"
        return self._any_grammars

    @property
    def busy(self) -> bool:
        return bool(self._compiling or self._waiting)

    @property
    def pause_seconds(self) -> float:
        """How long to wait for messages before the next `advance`."""
        own = _COMPILING_SECONDS if self._compiling else _REVIEW_SECONDS if self._waiting else math.inf
        return min(own, self._engine.pause_seconds)

    def stats(self) -> EngineStats:
        stats = self._engine.stats()
        waiting = len(self._waiting) + sum(len(self._held[grammar]) for grammar in self._compiling)
        return replace(stats, waiting=stats.waiting + waiting) if waiting else stats

    def prepare(self) -> None:
        if self._limits.has_standing_index:
            self._grammars.build_index()
            system.release_freed_memory()

    def advance(self, messages: list[object]) -> list[EngineEvent]:
        """Take these messages in, and let the engine take a step."""
        now = self._clock()
        self._awake_seconds += min(now - self._turned_at, _LONGEST_TURN_SECONDS)
        self._turned_at = now
        events = [event for message in messages for event in self._take(message)] + self._take_compiled()
        if self._awake_seconds >= self._review_at and (self._held or self._waiting or self._has_reservation):
            self._review_at = self._awake_seconds + _REVIEW_SECONDS
            events += self._review()
        return [self._note(*event) for event in events + self._engine.advance()]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def _has_reservation(self) -> bool:
        return bool(self._reserved_bytes or self._index_bytes or self._is_asking)

    def _take(self, message: object) -> list[EngineEvent]:
        if isinstance(message, wire.Cancel):
            self._engine.cancel(message.request_id)
            self._end(message.request_id)
        elif isinstance(message, wire.Forget):
            self._engine.forget(message.keys)
        elif isinstance(message, wire.Add):
            if (text := message.request.grammar) is None:
                return self._add(message)
            grammar = self._grammars.get(text)
            add = replace(message, request=replace(message.request, grammar=grammar.text))
            self._waiting[add.request_id] = _GuidedRequest(add, grammar, self._awake_seconds)
            self._review_at = 0
        return []

    def _take_compiled(self) -> list[EngineEvent]:
        events = []
        for grammar in [grammar for grammar, future in self._compiling.items() if future.done()]:
            self._compiling.pop(grammar).result()
            self._review_at = 0
            events += [event for guided in self._held[grammar].values() for event in self._add(guided.add)]
            self._release_if_unused(grammar)
        return events

    def _add(self, message: wire.Add) -> list[EngineEvent]:
        try:
            self._engine.add(message.request_id, message.request, message.arrived_at)
        except ValueError as error:
            return [(message.request_id, Failure(str(error)))]
        return []

    def _note(self, request_id: int, outcome: Output | Failure) -> EngineEvent:
        if guided := self._admitted.get(request_id) or self._waiting.get(request_id):
            if isinstance(outcome, Failure) or outcome.finish_reason:
                self._end(request_id)
            else:
                guided.tokens.append(outcome.token)
            if isinstance(outcome, Failure) and outcome.message.startswith(FORMAT_FAULT):
                outcome = replace(outcome, is_bad_request=True)
        return request_id, outcome

    def _end(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if guided := self._admitted.pop(request_id, None):
            del self._held[guided.grammar][request_id]
            self._release_if_unused(guided.grammar)

    def _release_if_unused(self, grammar: Grammar) -> None:
        if not self._held[grammar] and grammar not in self._compiling:
            del self._held[grammar]
            grammar.close()
            self._review_at = 0

    def _review(self) -> list[EngineEvent]:
        was_asking, self._is_asking = self._is_asking, False
        if self._held:
            self._held_at = self._awake_seconds
        if self._cover(self._needed_bytes()):
            self._covered_at = self._awake_seconds
            events = self._admit()
        elif self._is_asking and self._awake_seconds - self._covered_at < HOPELESS_SECONDS:
            events = []
        else:
            events = self._make_way()
        if was_asking and not self._is_asking:
            self._tenant.ask_to_reserve(0)
        self._give_back()
        return events + self._timed_out()

    def _needed_bytes(self) -> int:
        return self._index_bytes + sum(grammar.size_bytes for grammar in self._held)

    def _growth_bytes(self, *others: _GuidedRequest) -> int:
        """Return what lets any one grammar reach its reply's end. The others can make way for it."""
        requests = (*self._firsts(), *others)
        return max((each.grammar.growth_bytes(each.add.request.max_tokens) for each in requests), default=0)

    def _firsts(self) -> list[_GuidedRequest]:
        """Return the oldest request of each grammar that has memory."""
        return [next(iter(requests.values())) for requests in self._held.values() if requests]

    def _cover(self, needed_bytes: int, growth_bytes: int = 0) -> bool:
        """Have this much booked, with as much of the growth as can be had. Pools may have to shrink first."""
        for size_bytes in dict.fromkeys(needed_bytes + part for part in (growth_bytes, growth_bytes // 4, 0)):
            size_bytes = ceil_div(size_bytes - self._limits.room_bytes, MIB) * MIB
            if size_bytes <= self._reserved_bytes:
                return True
            if self._is_asking:  # what an earlier request asked for stands
                continue
            if self._tenant.reserve(size_bytes):
                self._reserved_bytes = size_bytes
                return True
            if self._tenant.ask_to_reserve(size_bytes):
                self._is_asking = True
                return False
        return False

    def _admit(self) -> list[EngineEvent]:
        firsts = self._firsts()
        clients, groups = Counter(b.origin.client for b in firsts), Counter(b.origin.group for b in firsts)

        waiting = {
            party for each in self._waiting.values() for party in (each.origin.client, each.origin.group)
        }
        served = self._served = {party: at for party, at in self._served.items() if party in waiting}

        def turn(guided: _GuidedRequest) -> tuple[float, ...]:
            client, group, priority = guided.origin.client, guided.origin.group, guided.origin.priority
            return clients[client], served.get(client, -1), priority, groups[group], served.get(group, -1)

        events: list[EngineEvent] = []
        blocked: _GuidedRequest | None = None
        refused_bytes = math.inf
        for guided in sorted(self._waiting.values(), key=turn):
            grammar = guided.grammar
            if blocked and blocked.passes >= _MOST_PASSES:
                break
            if grammar not in self._held:
                if not self._has_thread(grammar):
                    continue
                index_bytes = 0 if self._limits.has_standing_index else self._grammars.index_bytes
                if (size_bytes := max(grammar.size_bytes, guided.least_bytes)) >= refused_bytes:
                    continue
                if not self._could_ever_hold(size_bytes + index_bytes):
                    events.append(self._refuse(guided, size_bytes + index_bytes))
                    continue
                needed_bytes = self._needed_bytes() - self._index_bytes + index_bytes + size_bytes
                has_place = len(self._held) < self._limits.most_compiled
                if not (has_place and self._cover(needed_bytes, self._growth_bytes(guided))):
                    blocked, refused_bytes = blocked or guided, size_bytes
                    continue
                self._index_bytes, self._held[grammar] = index_bytes, {}
                grammar.least_bytes = guided.least_bytes
                self._compiling[grammar] = self._threads.submit(grammar.compile)
            served[guided.origin.client] = served[guided.origin.group] = self._awake_seconds
            request_id = guided.add.request_id
            self._held[grammar][request_id] = self._admitted[request_id] = self._waiting.pop(request_id)
            if grammar not in self._compiling:
                events += self._add(guided.add)
            if blocked:
                blocked.passes += 1
        return events

    def _has_thread(self, grammar: Grammar) -> bool:
        is_large = len(grammar.text) > _LARGE_CHARS
        alike = sum((len(other.text) > _LARGE_CHARS) == is_large for other in self._compiling)
        return alike < (_LARGE_THREADS if is_large else _SMALL_THREADS)

    def _could_ever_hold(self, size_bytes: int) -> bool:
        if (more_bytes := size_bytes - self._limits.room_bytes) <= self._reserved_bytes:
            return True
        entry = replace(self._tenant.entry, reserved_bytes=0)
        return more_bytes + MIB <= reservable_bytes(entry, at_rest(self._tenant.snapshot), time.time())

    def _refuse(self, guided: _GuidedRequest, size_bytes: int) -> EngineEvent:
        return guided.add.request_id, Failure(
            f"{FORMAT_FAULT} needs {format_size(size_bytes)} of memory, which this model cannot get. "
            f"{self._tenant.holdings()} Use a smaller schema or a lower max_tokens, or raise the limit."
        )

    def _make_way(self) -> list[EngineEvent]:
        """Send the latest grammars back to wait until the rest fit. Of the last one, send one request."""
        booked_bytes = self._limits.room_bytes + self._reserved_bytes
        compiled = [grammar for grammar in self._held if grammar not in self._compiling]
        while len(compiled) > 1 and self._needed_bytes() > booked_bytes:
            for guided in list(self._held[compiled.pop()].values()):
                self._requeue(guided)
        if self._compiling or self._needed_bytes() <= booked_bytes:
            return []
        *earlier, latest = self._admitted.values()
        if earlier:
            self._requeue(latest)
            return []
        self._engine.cancel(latest.add.request_id)
        return [self._refuse(latest, self._needed_bytes())]

    def _requeue(self, guided: _GuidedRequest) -> None:
        """The engine's next step collects any token of its that is in flight, before it can join again."""
        request_id, request = guided.add.request_id, guided.add.request
        least_bytes = guided.grammar.size_bytes
        self._engine.cancel(request_id)
        self._end(request_id)
        if guided.tokens:
            request = replace(request, generated=(*request.generated, *guided.tokens), prompt_logprobs=None)
        again = _GuidedRequest(replace(guided.add, request=request), guided.grammar, self._awake_seconds)
        again.least_bytes = least_bytes
        self._waiting = {request_id: again} | self._waiting

    def _give_back(self) -> None:
        if self._index_bytes and not self._held and not self._waiting:
            stats = self._engine.stats()
            is_in_the_way = stats.waiting and not stats.running and self._engine.pause_seconds
            if is_in_the_way or self._awake_seconds - self._held_at >= _INDEX_IDLE_SECONDS:
                self._grammars.drop_index()
                self._index_bytes = 0
        if not self._reserved_bytes or self._is_asking:
            return
        wanted_bytes = max(self._needed_bytes() + self._growth_bytes() - self._limits.room_bytes, 0)
        size_bytes = ceil_div(wanted_bytes, MIB) * MIB
        # While requests wait, they would only take it again.
        if size_bytes < self._reserved_bytes and not (self._waiting and self._held):
            system.release_freed_memory()
            self._tenant.reserve(size_bytes)
            self._reserved_bytes = size_bytes

    def _timed_out(self) -> list[EngineEvent]:
        """Fail the requests past --queue-timeout. One waits for as long as its client has a grammar."""
        advancing, timeout = {b.origin.client for b in self._admitted.values()}, self._limits.queue_seconds
        late = []
        for request_id, guided in self._waiting.items():
            if guided.origin.client in advancing:
                guided.since = self._awake_seconds
            elif self._awake_seconds - guided.since > timeout:
                late.append(request_id)
        if not late:
            return []
        message = (
            f"This request's response format got no memory within {timeout:g} s (--queue-timeout). "
            f"{self._tenant.holdings()} Try again later, or raise the limit."
        )
        return [(request_id, Failure(message, can_retry=True)) for request_id in late]
