"""A front process's reservations beside real engines, in simulation."""

import json
import os
import random
from dataclasses import replace

import pytest

from mlxserve.core.memory import elastic
from mlxserve.core.memory.budget import ALLOWANCE_BYTES, headroom_bytes
from mlxserve.core.memory.front import LedgerRoom, Need
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.shares import spendable_bytes
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.units import GIB, MIB
from tests.core.memory.test_sharing import LIMIT, PAGE, SMALL, all_complete, pool_pages, request, saturate
from tests.core.simulation import simulated_machine

REST = 60 * MIB
ROOM = LIMIT - headroom_bytes(LIMIT) - SMALL.fixed_bytes - REST - ALLOWANCE_BYTES


class Front:
    """Its resident size is its size at rest, what it has reserved, and garbage that a trim frees."""

    def __init__(self, machine):
        self.machine = machine
        self.rest_bytes, self.garbage_bytes, self.drops = REST, 0, 0
        self.tenant = Tenant(Ledger(machine.home), Entry(name="front"), machine.clock, machine.clock)
        self.room = LedgerRoom(self.tenant, self.resident_bytes, self.trim, 64 * GIB, machine.clock)
        self.room.drop_caches = self.drop_caches
        self.room.review()

    def resident_bytes(self):
        return self.rest_bytes + self.room.held_bytes + self.garbage_bytes

    def trim(self):
        self.garbage_bytes = 0

    def drop_caches(self):
        self.drops += 1
        self.free(self.room.lasting_bytes)
        self.room.lasting_bytes = 0

    def free(self, size_bytes):
        self.room.held_bytes -= size_bytes
        self.garbage_bytes += size_bytes

    def reserve(self, size_bytes):
        """Claim as a request does, which waits only while engines can make room."""
        room, need = self.room, Need(self.room.held_bytes + size_bytes, 0, self.machine.now)
        room.ask(self, need)
        while not (is_met := room.claim(need)):
            if need.size_bytes > room.most_bytes(need) or self.machine.now > need.since + 5:
                break
            self.machine.run(0.06)
        room.ask(self, None)
        if is_met:
            room.held_bytes += size_bytes
            self.garbage_bytes = max(self.garbage_bytes - size_bytes, 0)
        return is_met

    def run(self, seconds):
        for _ in range(seconds):
            self.room.review()
            self.machine.run(1)


@pytest.fixture
def machine():
    with simulated_machine(LIMIT) as machine:
        yield machine


@pytest.fixture
def front(machine):
    front = Front(machine)
    yield front
    front.tenant.leave()


def test_the_allowance_needs_no_ledger(machine, front):
    assert front.tenant.entry.fixed_bytes == REST + ALLOWANCE_BYTES
    front.tenant.membership.write = None
    machine.run(10)
    assert front.reserve(ALLOWANCE_BYTES)


def test_cached_pages_make_room_and_freed_memory_is_credited(machine, front):
    first = machine.add("first", SMALL)
    saturate(first)
    machine.finish()
    full_pages = pool_pages(first)
    assert full_pages == ROOM // MIB
    assert front.reserve(200 * MIB)
    assert pool_pages(first) <= full_pages - 184
    front.free(200 * MIB)
    front.run(1)
    assert front.tenant.entry.fixed_bytes == REST + ALLOWANCE_BYTES
    saturate(first)
    machine.finish()
    assert pool_pages(first) == full_pages


def test_requests_take_at_most_half_of_the_room_for_kv(machine, front):
    machine.add("first", SMALL)
    front.run(2)
    assert front.room.most_bytes_ever(Need(0)) == ALLOWANCE_BYTES + ROOM // 2
    began_at = machine.now
    assert not front.reserve(ALLOWANCE_BYTES + ROOM // 2 + 1)
    assert machine.now == began_at
    assert front.reserve(ALLOWANCE_BYTES + ROOM // 2)


def test_what_an_admitted_request_was_promised_is_not_taken(machine, front):
    call = machine.add("first", SMALL).send(request(490, 10 * PAGE))
    machine.run(1)
    assert not front.reserve(200 * MIB)
    assert front.room.most_bytes_ever(Need(0)) > 200 * MIB
    assert front.reserve(90 * MIB)
    machine.finish()
    assert all_complete([call])
    machine.run(1)
    assert front.reserve(110 * MIB)


def test_reservations_borrow_the_promise_of_a_reply_without_a_limit_and_loads_do_not(machine, front):
    first = machine.add("first", SMALL)
    saturate(first)
    machine.finish()
    call = first.send(request(1, 10**6))
    front.run(2)
    second = machine.add("second", SMALL)
    front.run(2)
    assert front.reserve(ROOM // 2)
    front.run(2)
    assert (call.outcome, second.engine, front.room.problem()) == (None, None, None)


def test_no_model_unloads_for_what_a_reservation_has_borrowed(machine, front):
    first, idle = machine.add("first", SMALL), machine.add("idle", replace(SMALL, unloadable=True))
    idle.send(request(1))
    machine.finish()
    first.send(request(1, 10**6))
    front.run(2)
    assert front.reserve(100 * MIB)
    front.run(3)
    assert idle.engine


def reply_whose_room_is_borrowed(machine, front):
    first = machine.add("first", replace(SMALL, step_seconds=0.005))
    call = first.send(request(ROOM // MIB - 60, 10**6))
    machine.run(0.5)
    assert front.reserve(ALLOWANCE_BYTES + 20 * MIB)
    return first, call


def test_a_reply_waits_for_what_was_borrowed_and_then_fills_the_whole_room(machine, front, caplog):
    first, call = reply_whose_room_is_borrowed(machine, front)
    front.run(15)
    behind = first.send(request(1))
    front.run(2)
    assert (call.outcome, behind.outcome) == (None, "length")
    front.free(front.room.held_bytes)
    front.run(1)
    machine.finish()
    assert (call.outcome, len(call.tokens) >= 60 * PAGE) == ("length", True)
    assert first.engine.stats().prefill_tokens_total < len(call.request.prompt) + 8 * PAGE
    length = len(call.request.prompt) + len(call.tokens)
    assert f"ended at a length of {length:,} tokens, short of its 10,560" in caplog.text


def test_caches_give_back_what_they_borrowed_before_the_reply_must_wait(machine, front):
    _, call = reply_whose_room_is_borrowed(machine, front)
    front.room.lasting_bytes = front.room.held_bytes
    front.run(8)
    assert (call.outcome, len(call.tokens) >= 60 * PAGE) == ("length", True)


def test_a_reply_whose_room_never_comes_back_fails_with_the_reason(machine, front, monkeypatch):
    monkeypatch.setattr(elastic, "_BORROWED_SECONDS", 5)
    _, call = reply_whose_room_is_borrowed(machine, front)
    front.run(12)
    assert "front (pid 0) holds" in call.failure


def test_an_idle_model_unloads_for_a_reservation_but_the_largest_stays(machine, front):
    small, large = (
        machine.add(f"{size}", replace(SMALL, fixed_bytes=size * MIB, unloadable=True)) for size in (350, 450)
    )
    for each in (small, large):
        each.send(request(1))
    machine.finish()
    machine.run(1)
    assert small.engine
    assert front.reserve(200 * MIB)
    assert [bool(each.engine) for each in (small, large)].count(True) == 1
    call = large.send(request(10))
    machine.finish()
    assert all_complete([call])


def test_a_reservation_that_is_refused_takes_nothing_from_engines(machine, front):
    """The entry is also what the engines of release 0.1.0 read, which subtract all that is wanted."""
    machine.add("first", SMALL)
    front.run(1)
    front.room.ask("a request", Need(5 * GIB, 0, machine.now))
    front.run(1)
    entry = json.loads((machine.home / f"ledger/{front.tenant.entry.id}.json").read_text())
    assert (entry["fixed_wanted_bytes"], entry["since"]) == (REST + ALLOWANCE_BYTES, 0)


def test_memory_beyond_the_books_is_counted_and_health_follows_it(machine, front):
    first = machine.add("first", SMALL)
    front.run(2)
    assert front.room.problem() is None
    front.rest_bytes += 700 * MIB
    front.run(5)
    assert front.tenant.entry.fixed_bytes >= REST + 700 * MIB
    assert "first has no memory for an ordinary request" in front.room.problem()
    assert front.drops

    front.rest_bytes, front.garbage_bytes = REST, 700 * MIB
    front.run(2)
    assert front.room.problem() is None
    assert front.tenant.entry.fixed_bytes == REST + ALLOWANCE_BYTES
    call = first.send(request(500))
    machine.finish()
    assert all_complete([call])


def test_a_model_that_could_not_load_again_is_ill_health(machine, front):
    model = machine.add("model", replace(SMALL, unloadable=True))
    model.send(request(1))
    front.run(2)
    model.kill()
    neighbour = machine.add("neighbour", replace(SMALL, fixed_bytes=700 * MIB, server_pid=9))
    front.run(2)
    assert "neighbour (pid 2) holds 700 MiB" in front.room.problem()
    assert not front.drops
    neighbour.kill()
    front.run(1)
    assert front.room.problem() is None


def test_a_full_queue_is_not_ill_health(machine, front):
    calls = saturate(machine.add("first", SMALL), count=60)
    machine.run(1)
    assert front.reserve(250 * MIB)
    while not all(call.outcome for call in calls):
        front.run(1)
        assert front.room.problem() is None
    assert all_complete(calls)
    assert not front.drops


def test_caches_give_way_to_a_prompt_that_needs_their_room(machine, front):
    first = machine.add("first", SMALL)
    assert front.reserve(100 * MIB)
    front.room.lasting_bytes = 100 * MIB
    front.run(3)
    assert not front.drops
    call = first.send(request(ROOM // MIB - 20))
    front.run(8)
    assert all_complete([call])


def test_the_allowance_gives_way_to_a_promise_when_the_process_grows(machine, front):
    call = machine.add("first", SMALL).send(request(ROOM // MIB - 20, 20 * PAGE - 1))
    front.run(1)
    front.rest_bytes += 6 * MIB
    front.run(2)
    assert front.room.size_bytes == ALLOWANCE_BYTES - 6 * MIB
    front.run(18)
    assert all_complete([call])
    assert front.room.size_bytes == ALLOWANCE_BYTES


def test_two_servers_with_limits_of_their_own_get_that_much_each(machine):
    own_bytes = 450 * MIB
    model = replace(SMALL, fixed_bytes=50 * MIB, server_limit_bytes=own_bytes)
    servers = [
        [machine.add(f"{pid}.{n}", replace(model, server_pid=pid)) for n in range(pid)] for pid in (1, 3)
    ]
    calls = [
        call
        for server in servers
        for each in server
        for call in saturate(each, count=12, pages=40, max_tokens=20)
    ]
    peaks = [0, 0]
    while not all(call.outcome for call in calls):
        machine.run(0.2)
        held = (sum(each.tenant.entry.held_bytes for each in server) for server in servers)
        peaks = list(map(max, peaks, held))
    assert all_complete(calls)
    spendable = own_bytes - headroom_bytes(own_bytes)
    assert all(spendable - 3 * MIB <= peak <= spendable for peak in peaks)

    too_long = servers[0][0].send(request(400))
    machine.finish()
    assert "budget of 450 MiB" in too_long.failure
    assert "set by --gpu-memory-utilization of 1.0 (pid 1)" in too_long.failure


@pytest.mark.parametrize("seed", range(int(os.environ.get("MLXSERVE_TEST_SEEDS", 8))))
def test_random_reservations_stay_in_budget_and_end_no_request(machine, front, seed):
    rng = random.Random(seed)
    own_bytes = rng.choice([0, 900 * MIB])
    for index in range(rng.randint(1, 3)):
        model = replace(SMALL, fixed_bytes=rng.randint(50, 200) * MIB, server_limit_bytes=own_bytes)
        machine.add(f"model {index}", replace(model, unloadable=index > 0, step_seconds=0.05))
    front.run(1)
    held, granted = [], 0
    for _ in range(40):
        event = rng.random()
        if event < 0.4:
            rng.choice(machine.instances).send(request(rng.choice([1, 20, 60]), rng.randint(1, 40), seed))
        elif event < 0.75:
            if front.reserve(size_bytes := rng.choice([1, 20, 150, 400]) * MIB):
                held.append(size_bytes)
                granted += 1
        elif held:
            front.free(held.pop(rng.randrange(len(held))))
        front.run(rng.choice([0, 1]))
        snapshot = Ledger(machine.home).read()
        assert snapshot.used_bytes <= min(map(spendable_bytes, snapshot.budgets_of(front.tenant.entry)))
        assert front.resident_bytes() <= front.tenant.entry.fixed_bytes
        assert front.room.problem() is None
    front.free(sum(held))
    front.run(1)
    machine.finish(seconds=300)
    assert granted
    assert all_complete([call for each in machine.instances for call in each.calls.values()])
    assert front.tenant.entry.fixed_bytes == REST + ALLOWANCE_BYTES
