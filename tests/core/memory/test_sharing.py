"""Engines that share one budget, in simulation."""

import functools
import os
import random
import shutil
from dataclasses import replace

import pytest

from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.memory.thrash_detector import SystemStats
from mlxserve.core.request import Origin, Request
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.units import GIB, MIB
from tests.core.simulation import Model, simulated_machine

PAGE = 16
LIMIT = 1024 * MIB
# Scenarios in which loads, unloads and turns wait on each other.
HARD_SEEDS = (35, 129, 228, 290)
# Alone it has room for 660 pages, and beside a second for 360.
SMALL = Model(300 * MIB, MIB, 660, SchedulerConfig(PAGE, 660 * PAGE, max_num_seqs=12, max_step_tokens=512))


@pytest.fixture
def machine(caplog):
    caplog.set_level("INFO")
    with simulated_machine(LIMIT) as machine:
        yield machine


def request(pages, max_tokens=20, salt=None):
    return Request(tuple(random.Random(salt).randbytes(int(pages * PAGE))), max_tokens)


def saturate(instance, count=24, pages=60, max_tokens=60):
    return [instance.send(request(pages, max_tokens, salt=n)) for n in range(count)]


def pool_pages(instance):
    return instance.runner.pool_pages


def all_complete(calls):
    return all(len(call.tokens) == call.request.max_tokens for call in calls)


def test_a_lone_model_takes_everything_and_gives_it_back_when_idle(machine):
    first = machine.add("first", SMALL)
    calls = saturate(first)
    machine.finish()
    assert all_complete(calls)
    assert machine.peak_bytes == LIMIT - headroom_bytes(LIMIT)
    machine.run(280)
    assert pool_pages(first) == 660  # all of it prefix cache
    machine.run(30)
    assert pool_pages(first) == 2048 // PAGE


def test_without_a_prefix_cache_the_pool_goes_within_seconds(machine):
    first = machine.add("first", replace(SMALL, limits=replace(SMALL.limits, prefix_caching=False)))
    saturate(first)
    machine.finish()
    machine.run(11)
    assert pool_pages(first) == 2048 // PAGE


def test_a_newcomer_loads_and_gets_an_even_share(machine):
    first = machine.add("first", SMALL)
    calls = saturate(first, count=60)
    machine.run(3)
    assert pool_pages(first) == 660
    second = machine.add("second", SMALL)
    calls += (later := saturate(second))
    machine.run(3)
    assert later[0].first_token_at - later[0].arrived_at < 2
    assert 130 <= pool_pages(first) <= 180
    assert 130 <= pool_pages(second) <= 180
    machine.finish()
    assert all_complete(calls)


def test_cached_pages_go_before_anything_is_preempted(machine):
    first = machine.add("first", SMALL)
    saturate(first)
    machine.finish()
    preemptions = first.engine.stats().preemptions_total
    long_answer = first.send(request(50, 300))
    machine.run(1)
    machine.add("second", SMALL).send(request(200))
    machine.finish()
    assert all_complete([long_answer])
    assert first.engine.stats().preemptions_total == preemptions


def test_two_requests_that_cannot_both_fit_take_turns(machine, caplog):
    first, second = machine.add("first", SMALL), machine.add("second", SMALL)
    machine.run(1)
    calls = [first.send(request(170, 1500)), second.send(request(170, 1500))]
    machine.finish()
    assert all_complete(calls)
    assert "waiting for memory. Of the budget of 1.00 GiB, " in caplog.text
    assert "first (pid 1) holds" in caplog.text


def test_a_long_queue_does_not_buy_turn_after_turn(machine):
    first, second = machine.add("first", SMALL), machine.add("second", SMALL)
    machine.run(1)
    calls = saturate(first, count=12, pages=200)
    machine.run(0.1)
    latecomer = second.send(request(200))
    machine.finish()
    assert all_complete([*calls, latecomer])
    assert latecomer.first_token_at < calls[3].first_token_at


def test_a_load_waits_for_an_admitted_request_that_needs_its_room_but_not_for_later_ones(machine):
    first = machine.add("first", SMALL)
    long_prompt = first.send(request(500, 200))
    machine.run(1)
    second = machine.add("second", SMALL)
    while not second.engine:
        assert machine.now < 1030, "the newcomer starved"
        first.send(replace(request(1, 10**6), stop_token_ids=frozenset({0})))
        machine.run(0.2)
    assert all_complete([long_prompt])
    machine.finish()


def test_a_waiting_load_does_not_end_an_admitted_request(machine):
    first = machine.add("first", SMALL)
    calls = [first.send(request(1, 60)), first.send(request(500, 600))]
    machine.run(1)
    second = machine.add("second", SMALL)
    machine.finish()
    machine.run(2)
    assert all_complete(calls)
    assert second.engine


def test_a_newcomers_impossible_limit_does_not_end_an_admitted_request(machine):
    call = machine.add("first", SMALL).send(request(300, 600))
    machine.run(1)
    newcomer = Tenant(Ledger(machine.home), Entry(limit_bytes=400 * MIB), machine.clock, machine.clock)
    with pytest.raises(UserError, match="cannot give up"):
        newcomer.wait_for_fixed(200 * MIB, MIB, 60, lambda: machine.run(0.1))
    machine.finish()
    newcomer.leave()
    assert all_complete([call])


def test_a_prompt_with_no_room_beside_the_neighbour_is_refused_with_the_reason(machine):
    first, second = machine.add("first", SMALL), machine.add("second", SMALL)
    machine.run(1)
    too_long, behind = first.send(request(400)), first.send(request(10))
    machine.finish(seconds=5)
    assert "6,401 tokens" in too_long.failure
    assert "room for 5,760" in too_long.failure
    assert "second (pid 2) holds 300 MiB" in too_long.failure
    assert all_complete([behind])

    second.kill()
    retry = first.send(too_long.request)
    machine.finish(seconds=1)
    assert all_complete([retry])


def test_a_stopped_process_keeps_its_memory_and_makes_nobody_wait(machine):
    first, second = machine.add("first", SMALL), machine.add("second", SMALL)
    machine.run(1)
    calls = saturate(first, count=4)
    machine.run(1)
    machine.stopped.add(first.pid)
    fits, does_not = second.send(request(10)), second.send(request(200))
    machine.run(4)
    assert all_complete([fits])
    assert "first (pid 1, suspended)" in does_not.failure
    machine.stopped.clear()
    machine.finish()
    assert all_complete(calls)


@pytest.mark.parametrize("damage", [b"", b"[1]", b'{"pid": "x"}', b"\xff" * 100_000, None])
def test_a_damaged_ledger_mends_itself(machine, damage):
    first = machine.add("first", SMALL)
    calls = saturate(first)
    machine.run(2)
    if damage is None:
        shutil.rmtree(machine.home / "ledger")
        machine.run(0.3)
    for path in (machine.home / "ledger").glob("*.json"):
        path.write_bytes(damage or b"")
    calls.append(machine.add("second", SMALL).send(request(100)))
    machine.run(3)
    assert all_complete(calls[-1:])
    machine.finish()
    assert all_complete(calls)


def test_models_that_do_not_fit_together_swap_and_neither_starves(machine):
    large = replace(SMALL, fixed_bytes=600 * MIB, unloadable=True)
    first, second = machine.add("first", large), machine.add("second", large)
    calls = []
    for turn in range(60):
        calls.append((first if turn % 5 else second).send(request(20, 40)))
        machine.run(0.4)
    machine.finish()
    assert all_complete(calls)
    assert max(call.first_token_at - call.arrived_at for call in calls) < 6
    assert first.loads > 1 < second.loads


def test_the_least_that_must_go_is_unloaded(machine):
    idle, other = (machine.add(name, replace(SMALL, unloadable=True)) for name in ("idle", "other"))
    pinned = machine.add("pinned", SMALL)
    calls = [idle.send(request(1)), other.send(request(1))]
    machine.finish()
    calls.append(pinned.send(request(200)))
    machine.finish()
    assert all_complete(calls)
    assert [bool(each.engine) for each in (idle, other)].count(True) == 1


@pytest.mark.parametrize(
    ("spare_tokens", "max_tokens", "stops", "unloads"),
    [(14, 200, False, True), (600, 1000, False, True), (2000, 10**6, True, False)],
    ids=["at once", "late in the reply", "a short reply with no limit"],
)
def test_an_idle_model_unloads_before_a_reply_is_cut_short(machine, spare_tokens, max_tokens, stops, unloads):
    pinned, idle = machine.add("pinned", SMALL), machine.add("idle", replace(SMALL, unloadable=True))
    idle.send(request(1))
    machine.finish()
    machine.run(2)
    asked = request(360 - spare_tokens / PAGE, max_tokens, salt=0)
    call = pinned.send(replace(asked, stop_token_ids=frozenset({0} if stops else ())))
    machine.finish()
    machine.run(2)
    assert call.outcome == "stop" if stops else all_complete([call])
    assert (idle.engine is None) == unloads


def test_two_busy_on_demand_models_do_not_wait_for_each_other_to_unload(machine):
    models = [machine.add(name, replace(SMALL, unloadable=True)) for name in ("first", "second")]
    for model in models:
        model.send(request(1))
    machine.finish()
    machine.run(2)
    calls = [model.send(request(355, 400, salt=0)) for model in models]
    machine.finish(seconds=60)
    assert [call.outcome for call in calls] == ["length"] * 2


def test_the_pool_gives_way_to_other_programs_but_requests_still_finish(machine):
    first = machine.add("first", SMALL)
    calls = saturate(first)
    machine.run(3)
    machine.system_stats = lambda: SystemStats(available_bytes=max(0, 900 * MIB - first.real_bytes))
    machine.run(7)
    assert 60 < pool_pages(first) <= 90
    machine.finish()
    assert all_complete(calls)


def test_pressure_that_holds_the_pool_is_said_once(machine, caplog):
    machine.system_stats = lambda: SystemStats(100 * GIB, under_pressure=True)
    calls = saturate(machine.add("first", SMALL))
    machine.finish()
    assert all_complete(calls)
    assert caplog.text.count("short of memory") == 1


def test_a_machine_whose_memory_cannot_be_read_keeps_its_whole_budget(machine):
    machine.system_stats = SystemStats
    first = machine.add("first", SMALL)
    saturate(first)
    machine.run(3)
    assert pool_pages(first) == SMALL.capacity_pages


@pytest.mark.parametrize("evidence", ["swap", "pressure", "none"])
def test_the_thrash_detector_shrinks_a_pool_that_has_made_steps_collapse(machine, caplog, evidence):
    first = machine.add("first", SMALL)
    first.slowdown = lambda step: 100 if step.pool_pages > 400 else 1
    machine.system_stats = lambda: SystemStats(
        100 * GIB,
        swap_bytes=int(machine.now * 50 * MIB) * (evidence == "swap"),
        under_pressure=evidence == "pressure" and pool_pages(first) > 600,
    )
    calls = saturate(first, count=48)
    machine.finish(seconds=60)  # at the collapsed rate it would take over ten minutes
    assert all_complete(calls)
    assert caplog.text.count("shrinking the KV pool") == 1

    first.slowdown = lambda step: 1
    machine.run(60)
    saturate(first)
    machine.finish()
    assert pool_pages(first) == 660


@pytest.mark.parametrize("gradual", [False, True])
def test_a_spell_of_swapping_is_one_line_and_one_minute(machine, caplog, gradual):
    first = machine.add("first", SMALL)
    saturate(first, count=24, pages=34, max_tokens=320)
    machine.run(3)
    began_at = machine.now
    machine.system_stats = lambda: SystemStats(
        100 * GIB, swap_bytes=int(min(machine.now, began_at + 20) * 50 * MIB)
    )
    first.slowdown = lambda step: 1.2 ** (machine.now - began_at) if gradual else 6
    machine.run(20)
    first.slowdown = lambda step: 1
    machine.run(60)
    saturate(first)
    machine.finish()
    assert caplog.text.count("shrinking the KV pool") == 1
    assert pool_pages(first) == 660


def test_the_thrash_detector_ignores_a_slowdown_that_did_not_come_with_a_larger_pool(machine, caplog):
    first = machine.add("first", SMALL)
    for pages in (1, 500):
        first.send(request(pages, 40))
        machine.finish()
    first.slowdown = lambda step: 25
    first.send(request(1, 40))
    machine.finish()
    assert "shrinking" not in caplog.text


@pytest.mark.parametrize(
    ("slowdown", "system_stats"),
    [
        (50, SystemStats(GIB**2, cores_busy=True)),
        (10, SystemStats(GIB**2)),
        (1, SystemStats(GIB**2, under_pressure=True)),
    ],
    ids=["busy cores", "a shared GPU", "pressure that does not slow us"],
)
def test_the_thrash_detector_leaves_a_merely_busy_machine_alone(machine, caplog, slowdown, system_stats):
    first = machine.add("first", SMALL)
    first.slowdown = lambda step: slowdown if len(first.runner.steps) > 8 else 1
    machine.system_stats = lambda: system_stats
    saturate(first)
    machine.finish()
    assert "shrinking" not in caplog.text
    assert (pool_pages(first) == 660) != system_stats.under_pressure


@pytest.mark.parametrize("seed", [*range(int(os.environ.get("MLXSERVE_TEST_SEEDS", 30))), *HARD_SEEDS])
def test_random_traffic_stays_in_budget_and_every_request_ends(machine, seed):
    rng = random.Random(seed)
    for index in range(rng.randint(2, 4)):
        limits = replace(SMALL.limits, max_num_seqs=rng.randint(1, 8), max_step_tokens=rng.choice([200, 999]))
        unloadable = index > 1 or rng.random() < 0.3
        model = Model(rng.randint(50, 300) * MIB, MIB, 660, limits, unloadable, overlaps=rng.random() < 0.5)
        machine.add(f"model {index}", replace(model, step_seconds=0.05))
    for _ in range(40):
        instance, event = rng.choice(machine.instances), rng.random()
        if event < 0.75:
            pages = rng.choice([1, 30, 150, 340]) * rng.uniform(0.5, 1)
            number = len(instance.calls)
            origin = Origin("aab"[number % 3], number // 4) if seed % 2 == 0 else Origin()
            instance.send(replace(request(pages, rng.randint(1, 40), rng.randrange(4)), origin=origin))
        elif event < 0.85 and instance.open_calls:
            instance.cancel(rng.choice(list(instance.open_calls)))
        elif event < 0.9:
            instance.kill()
        else:
            machine.system_stats = functools.partial(SystemStats, rng.choice([0, 600 * MIB, 100 * GIB]))
        machine.run(rng.choice([0, 0.1, 1]))
    machine.finish(seconds=300)
    for instance in machine.instances:
        # Only a prompt that cannot fit beside the pinned models may be refused.
        residents = [each for each in machine.instances if each is instance or not each.model.unloadable]
        room_pages = (
            LIMIT - headroom_bytes(LIMIT) - sum(each.model.fixed_bytes for each in residents)
        ) // MIB
        for call in instance.calls.values():
            assert not call.failure or len(call.request.prompt) >= room_pages * PAGE, call.failure
    assert any(call.outcome == "length" for each in machine.instances for call in each.calls.values())
