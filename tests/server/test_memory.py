"""How requests and keys share the front's memory."""

import asyncio
import contextlib

import pytest

from mlxserve.core.memory.front import FixedRoom, LedgerRoom
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.units import GIB, KIB, MIB
from mlxserve.server import memory as module
from mlxserve.server.http.errors import ApiError
from mlxserve.server.memory import RequestMemory


def fill(memory, client, size_bytes):
    """Return as many reservations of this size as fit."""
    held = []
    while (reservation := memory.reserve(client)).try_hold("body", size_bytes):
        held.append(reservation)
    return held


def refusal(reservation, size_bytes, **options):
    with pytest.raises(ApiError) as error:
        asyncio.run(reservation.hold("prepare", size_bytes, **options))
    return error.value


@pytest.mark.parametrize("size_bytes", [300 * KIB, 2 * MIB, 28 * MIB])
def test_a_small_request_finds_room_beside_any_number_of_larger_ones(size_bytes):
    memory = RequestMemory(FixedRoom(64 * MIB))
    assert len(fill(memory, "", size_bytes)) * size_bytes >= 56 * MIB
    assert memory.reserve("").try_hold("body", 100 * KIB)


def test_a_key_with_many_small_requests_leaves_room_for_another():
    memory = RequestMemory(FixedRoom(16 * MIB))
    fill(memory, "greedy", 10 * KIB)
    assert memory.reserve("other").try_hold("body", 200 * KIB)


def test_a_refusal_says_whether_to_try_again_and_holds_nothing():
    memory = RequestMemory(FixedRoom(64 * MIB))
    [first] = fill(memory, "", 40 * MIB)
    later, never = (refusal(memory.reserve(""), size * MIB) for size in (56, 57))
    assert (later.status, never.status) == (503, 413)
    assert "--memory-limit" in str(later)
    assert "the most that one can have here is 56 MiB" in str(never)
    first.release()
    assert memory.held_bytes == 0
    asyncio.run(memory.reserve("").hold("prepare", 56 * MIB))


def test_of_requests_that_each_hold_a_part_one_gets_through():
    memory = RequestMemory(FixedRoom(64 * MIB))

    async def prepare(reservation):
        with contextlib.suppress(ApiError):
            await reservation.hold("prepare", 40 * MIB)
            return True
        await asyncio.sleep(0.2)  # its refusal is being sent
        reservation.release()
        return False

    async def together():
        return await asyncio.gather(*map(prepare, fill(memory, "", 14 * MIB)))

    assert sorted(asyncio.run(together())) == [False, False, False, True]


def test_a_key_cannot_take_back_what_a_refused_key_waits_for():
    now = [0]
    memory = RequestMemory(FixedRoom(108 * MIB), lambda: now[0])
    held = fill(memory, "greedy", 10 * MIB)
    assert refusal(memory.reserve("other"), 30 * MIB).status == 503
    for reservation in held[:3]:
        reservation.release()
        assert not fill(memory, "greedy", 10 * MIB)
    retry = memory.reserve("other")
    assert retry.try_hold("prepare", 30 * MIB)
    retry.release()
    now[0] = 60
    assert len(fill(memory, "greedy", 10 * MIB)) == 3


def test_a_running_reply_goes_before_newcomers_but_not_without_bound():
    memory = RequestMemory(FixedRoom(64 * MIB))
    reply, other, *_ = fill(memory, "", 14 * MIB)

    async def grow():
        await reply.hold("reply", 8 * MIB, running=True)  # in the headroom
        assert memory.problem() is None
        growing = asyncio.create_task(reply.hold("reply", 16 * MIB, running=True))
        while not memory.problem():
            await asyncio.sleep(0.01)
        assert "Running requests leave no memory" in memory.problem()
        assert not memory.reserve("other").try_hold("body", 330 * KIB)
        other.release()
        assert not memory.reserve("other").try_hold("body", 10 * MIB)
        await growing

    asyncio.run(asyncio.wait_for(grow(), 30))
    assert memory.problem() is None
    assert refusal(reply, 100 * MIB, running=True).status == 413


def test_replies_that_fill_the_room_leave_some_for_a_small_request_and_do_not_all_fail():
    memory = RequestMemory(FixedRoom(16 * MIB))

    async def write(reply):
        try:
            for size in range(1, 11):
                await reply.hold("reply", size * MIB, running=True)
                small = memory.reserve("")
                assert small.try_hold("body", 330 * KIB) == (memory.problem() is None)
                small.release()
                await asyncio.sleep(0)
        except ApiError as error:
            return error.status
        finally:
            reply.release()
        return 200

    async def together():
        return await asyncio.gather(*(write(memory.reserve("")) for _ in range(2)))

    assert sorted(asyncio.run(asyncio.wait_for(together(), 30))) == [200, 503]
    assert (memory.held_bytes, memory.room.grown_bytes) == (0, 0)


def test_a_full_queue_is_not_ill_health():
    memory = RequestMemory(FixedRoom(16 * MIB))
    fill(memory, "", 50 * KIB)
    assert not memory.reserve("").try_hold("body", 330 * KIB)
    assert memory.problem() is None


def test_a_lone_reply_takes_nothing_from_a_pool_that_needs_all_the_room(tmp_path):
    engine = Tenant(Ledger(tmp_path), Entry(pid=2, server_pid=1, is_engine=True, limit_bytes=21 * GIB))
    front = Tenant(Ledger(tmp_path), Entry(pid=1, server_pid=1))
    room = LedgerRoom(front, lambda: 60 * MIB, lambda: None, 32 * GIB)
    room.review()
    room_bytes, fixed_bytes = engine.update().room_bytes, front.entry.fixed_bytes
    engine.update(promised_bytes=room_bytes, pool_bytes=room_bytes)
    memory = RequestMemory(room)
    asyncio.run(memory.reserve("").hold("reply", 262_144 * 400, running=True))
    room.review()
    assert front.entry.fixed_wanted_bytes == fixed_bytes
    assert memory.reserve("").try_hold("body", 330 * KIB)


def test_work_that_outlasts_its_request_leaks_nothing():
    memory, released = RequestMemory(FixedRoom(64 * MIB)), []
    reservation = memory.reserve("")
    reservation.on_release(lambda: released.append(1))
    reservation.release()
    reservation.try_hold("prepare", MIB)
    assert (memory.held_bytes, released) == (0, [1])


def test_a_cache_is_dropped_for_a_request_that_needs_its_room_but_not_for_load():
    memory = RequestMemory(FixedRoom(64 * MIB))
    cache = memory.reserve()
    memory.when_short(cache.release)
    assert cache.try_hold("responses", 20 * MIB)
    others = fill(memory, "", 10 * MIB)
    assert refusal(memory.reserve(""), 10 * MIB).status == 503
    assert cache.held_bytes
    for each in others:
        each.release()
    asyncio.run(memory.reserve("").hold("prepare", 50 * MIB))
    assert not cache.held_bytes


def test_a_request_waits_for_a_pool_to_shrink_but_not_for_ever(tmp_path, monkeypatch):
    engine = Tenant(Ledger(tmp_path), Entry(pid=2, server_pid=1, name="model", is_engine=True))
    front = Tenant(Ledger(tmp_path), Entry(pid=1, server_pid=1, name="http://here", limit_bytes=GIB))
    room = LedgerRoom(front, lambda: 60 * MIB, lambda: None, 64 * GIB)
    room.review()
    engine.update()
    engine.grow_pool(1, 1024, MIB)
    memory = RequestMemory(room)

    with monkeypatch.context() as patch:
        patch.setattr(module, "WAIT_SECONDS", 0.1)
        error = refusal(memory.reserve(""), 100 * MIB)
    assert error.status == 503
    assert "set by --memory-limit of http://here (pid 1)" in str(error)
    room.review()
    assert front.entry.fixed_wanted_bytes == front.entry.fixed_bytes

    async def beside_a_willing_engine():
        holding = asyncio.create_task(memory.reserve("").hold("prepare", 100 * MIB))
        while not holding.done():
            engine.update(pool_bytes=min(engine.update().pool_bytes, engine.entry.pool_bytes))
            await asyncio.sleep(0.01)
        await holding

    asyncio.run(beside_a_willing_engine())
    assert Ledger(tmp_path).read().used_bytes <= 0.95 * GIB + 1
    assert front.entry.fixed_bytes >= 168 * MIB
