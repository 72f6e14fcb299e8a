"""Who waits for whom, in steps and simulated seconds."""

import itertools
import os
import random
import sys
from collections import defaultdict
from dataclasses import replace

import pytest

from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Origin, Request
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.request_queue import GRACE_STEPS
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.core.units import GIB, MIB
from tests.core.simulated_runner import SimulatedRunner, expected_tokens
from tests.core.simulation import Model, simulated_machine
from tests.core.test_engine import both_modes

PAGE = 32
DECODE_SECONDS = 0.02


def tokens(length, salt):
    return tuple(random.Random(salt).randbytes(length))


class Rig:
    """An engine that prefills 1,000 tokens a second."""

    def __init__(self, overlaps=True, places=16, pool_tokens=2**17, **limits):
        limits = SchedulerConfig(
            PAGE, pool_tokens, places, **{"max_step_tokens": 2048, "step_seconds": 0.2} | limits
        )
        self.runner = SimulatedRunner(PAGE, overlaps)
        self.runner.step_seconds = lambda step: (
            DECODE_SECONDS + sum(chunk.count for chunk in step.chunks if chunk.count > 1) / 1000
        )
        self.scheduler = Scheduler(limits, PagePool(pool_tokens // PAGE, 2), self.runner)
        self.engine = Engine(self.scheduler, self.runner)
        self.requests, self.replies, self.first_steps, self.ended = [], defaultdict(list), {}, []
        self.steps = 0

    def add(self, length, max_tokens, *origin, salt=None):
        id_ = len(self.requests)
        prompt = tokens(length, id_ if salt is None else salt)
        self.requests.append(Request(prompt, max_tokens, origin=Origin(*origin)))
        self.engine.add(id_, self.requests[-1])
        return id_

    def step(self, count=1):
        for _ in range(count):
            self.steps += 1
            for id_, output in self.engine.advance():
                self.first_steps.setdefault(id_, self.steps)
                self.replies[id_].append(output.token)
                if output.finish_reason:
                    self.ended.append(id_)
                    assert self.replies[id_] == expected_tokens(self.requests[id_], 2**20)

    def wait_for(self, id_):
        """Returns the steps and the seconds until its first token."""
        steps, seconds = self.steps, self.runner.seconds
        while id_ not in self.first_steps:
            assert self.steps < steps + 20_000, "it starved"
            self.step()
        return self.steps - steps, self.runner.seconds - seconds

    def finish(self):
        for _ in range(20_000):
            if not self.engine.busy:
                return
            self.step()
        pytest.fail("the engine never became idle")

    def running(self, client):
        return sum(self.requests[each.id].origin.client == client for each in self.scheduler.queue.running)


@pytest.mark.parametrize("keys", [1, 2], ids=["one request", "another key's 200"])
@pytest.mark.parametrize("pool_tokens", [2**17, 6016], ids=["places are short", "pages are short"])
@pytest.mark.parametrize(
    ("theirs", "ours"), [(20, 20), (20, 2500), (2500, 20), (2500, 2500), (2500, 1300)], ids=str
)
def test_a_newcomer_beside_200_prompts_waits_at_most_thrice_its_time_and_one_reply(
    keys, pool_tokens, theirs, ours
):
    alone, reply_tokens = Rig(), 50
    _, alone_seconds = alone.wait_for(alone.add(ours, 2))
    for head_start in (3, 20, 70):
        rig = Rig(pool_tokens=pool_tokens)
        for number in range(200):
            rig.add(theirs, reply_tokens, "a", number if keys == 2 else 0)
        rig.step(head_start)
        _, seconds = rig.wait_for(rig.add(ours, 2, "b" if keys == 2 else "a", 999))
        # With no room for it, the reply that it waits for may still have its prompt to prefill.
        reply_seconds = reply_tokens * DECODE_SECONDS + (theirs / 1000 if pool_tokens < 2**17 else 0)
        assert seconds <= 3 * alone_seconds + reply_seconds


@both_modes
@pytest.mark.parametrize("newcomer", [("b", 1), ("a", 1)], ids=["another key", "another request"])
@pytest.mark.parametrize("short_of", ["places", "pages"])
def test_very_long_replies_that_hold_everything_give_way(overlaps, newcomer, short_of):
    rig = Rig(overlaps, places=4 if short_of == "places" else 16, pool_tokens=8192)
    for _ in range(4):
        rig.add(1500, 400, "a", 0)
    rig.wait_for(3)
    steps, _ = rig.wait_for(rig.add(20 if short_of == "places" else 2500, 5, *newcomer))
    assert steps < GRACE_STEPS + 30
    assert not rig.ended
    rig.finish()
    assert rig.engine.stats().preemptions_total == 1


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    ("origins", "preemptions"),
    [
        ([("a", 0), ("a", 1), ("b", 2)], 0),
        ([("", 0), ("", 0), ("", 1)], 0),
        ([("", 0, 0), ("", 1, 0), ("", 2, -1)], 2),
    ],
    ids=["keys", "two choices", "priority"],
)
def test_nobody_is_preempted_unless_that_admits_the_waiting_prompt(prefix_caching, origins, preemptions):
    rig = Rig(pool_tokens=4096, prefix_caching=prefix_caching)
    rig.add(1000, 250, *origins[0])
    rig.wait_for(rig.add(500, 250, *origins[1]))
    rig.wait_for(rig.add(3500, 2, *origins[2]))
    assert (0 in rig.ended) == (not preemptions)
    rig.finish()
    assert rig.engine.stats().preemptions_total == preemptions


def test_several_replies_give_way_together_to_a_large_prompt():
    rig = Rig(pool_tokens=4096)
    for number in range(6):
        rig.add(400, 250, "a", number)
    rig.wait_for(5)
    steps, _ = rig.wait_for(rig.add(3000, 2, "b", 9))
    assert steps < GRACE_STEPS + 30
    assert rig.engine.stats().preemptions_total == 4


def test_an_overtaker_is_not_preempted_for_pages_that_it_shares_with_an_older_reply():
    rig = Rig(pool_tokens=4096)
    rig.wait_for(rig.add(1400, 300, "a", 0, salt=7))
    rig.add(3000, 2, "b", 1)
    rig.step(3)
    rig.add(1400, 300, "c", 2, salt=7)
    rig.step(200)
    assert (rig.running("c"), rig.engine.stats().preemptions_total) == (1, 0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MLXSERVE_TEST_SEEDS", 8))))
def test_mixes_of_long_replies_do_not_thrash(seed):
    rng = random.Random(seed)
    rig = Rig(places=rng.choice([2, 4, 16]), pool_tokens=2048, prefix_caching=rng.random() < 0.5)
    keys = rng.choice(["a", "ab", "abc"])
    for number in range(8):
        origin = (rng.choice(keys), number, rng.choice([0, 0, 0, -1]))
        length, reply_tokens = rng.choice([10, 150, 500, 1500]), rng.choice([5, 150, 300])
        for _ in range(rng.choice([1, 1, 3])):
            rig.add(length, reply_tokens, *origin)
        rig.step(rng.choice([0, 10, 100]))
    rig.finish()
    assert rig.engine.stats().preemptions_total <= 2 * len(rig.requests)
    assert rig.engine.stats().prefill_tokens_total <= 3 * sum(len(each.prompt) for each in rig.requests)


def test_a_small_request_passes_more_than_a_batch_of_prompts_that_wait_for_memory():
    rig = Rig(places=4, pool_tokens=4096)
    rig.wait_for(rig.add(1500, 300, "", 0))
    for number in range(1, 20):
        rig.add(3500, 2, "", number)
    rig.step(10)
    assert rig.wait_for(rig.add(2, 2, "", 99))[0] <= 3


def test_places_even_out_between_clients_and_then_stay_put():
    rig = Rig(places=7)
    for number in range(20):
        rig.add(20, 5000, "a", number)
    rig.step(5)
    for _ in range(20):
        rig.add(20, 5000, "b", 99)
    rig.step(10 * GRACE_STEPS)
    assert (rig.running("a"), rig.running("b"), rig.engine.stats().preemptions_total) == (4, 3, 3)


def test_the_client_with_the_most_gives_up_its_pages_first():
    rig = Rig(pool_tokens=1024)
    for number in range(3):
        rig.add(100, 300, "a", number)
    rig.step(5)
    youngest = rig.add(100, 300, "b", 9)
    rig.finish()
    assert rig.engine.stats().preemptions_total
    assert sum(start.sequence_id == youngest for step in rig.runner.steps for start in step.started) == 1


def test_a_lower_priority_goes_first_within_its_client_and_never_passes_another():
    rig = Rig(places=1)
    usual, late, urgent = (rig.add(20, 3, "a", group, rank) for group, rank in enumerate([0, 5, -9]))
    other = rig.add(20, 3, "b", 3, 100)
    also_urgent = rig.add(20, 3, "a", 4, -9)
    rig.finish()
    assert rig.ended == [urgent, other, also_urgent, usual, late]


def test_priority_takes_prefill_time_and_a_place_from_its_own_client_only():
    rig = Rig(places=2)
    other, own = rig.add(20, 500, "b", 0, 9), rig.add(20, 500, "a", 1)
    rig.step(5)
    urgent = rig.add(20, 5, "a", 2, -1)
    rig.finish()
    assert rig.ended == [urgent, other, own]

    rig = Rig()
    usual = rig.add(3000, 1, "a", 0)
    rig.step(3)
    urgent = rig.add(3000, 1, "a", 1, -1)
    rig.finish()
    assert rig.ended == [urgent, usual]


def test_one_clients_single_prompts_are_prefilled_one_after_another():
    rig = Rig()
    for number in range(4):
        rig.add(4000, 1, "a", number)
    _, seconds = rig.wait_for(0)
    assert seconds < 6


def test_copies_prefill_their_prompt_once_while_another_client_takes_turns():
    rig = Rig()
    for _ in range(8):
        rig.add(100 * PAGE + 1, 4, "a", 0, salt=77)
    rig.add(3000, 4, "b", 1)
    rig.finish()
    assert rig.engine.stats().prefill_tokens_total == 100 * PAGE + 8 + 3000


@both_modes
@pytest.mark.parametrize("origins", ["one request", "one key", "three keys"])
def test_a_small_request_uses_room_that_a_large_one_cannot_and_does_not_starve_it(overlaps, origins):
    def origin(name, number):
        return {"one request": ("", 0), "one key": ("", number), "three keys": (name, number)}[origins]

    rig = Rig(overlaps, pool_tokens=16384)
    reply = rig.add(6000, 300, *origin("a", 0))
    rig.wait_for(reply)
    large = rig.add(14000, 2, *origin("b", 1))
    rig.step(10)
    assert rig.wait_for(rig.add(2, 2, *origin("c", 2)))[0] <= 3
    # These would hold its room for far longer than the reply that it first waited for.
    while large not in rig.first_steps:
        rig.add(1000, 3000, *origin("c", len(rig.requests)))
        rig.step(20)
        assert rig.steps < 300 + GRACE_STEPS + 250
    assert rig.ended[:2] == [2, reply]


@both_modes
@pytest.mark.parametrize("seed", range(int(os.environ.get("MLXSERVE_TEST_SEEDS", 12))))
def test_under_endless_traffic_each_clients_wait_is_bounded(overlaps, seed):
    """Two clients always have more waiting than can run. A third asks for one thing at a time."""
    rng, numbers, reply_tokens = random.Random(seed), itertools.count(), 12
    pool_tokens, step_tokens = rng.choice([512, 1024, 8192]), 128
    rig = Rig(overlaps, rng.randint(1, 6), pool_tokens, max_step_tokens=step_tokens, step_seconds=None)
    sizes = {client: rng.choice([[5], [400], [5, 60, 400]]) for client in "abc"}
    # In its turn each of the three may prefill its longest prompt and write its longest reply, twice over.
    bound_steps = 2 * 3 * (400 // step_tokens + 3 + reply_tokens)
    open_ids, advanced_at = defaultdict(set), dict.fromkeys("abc", 0)
    for _ in range(400):
        for client, least in {"a": 8, "b": 8, "c": 1}.items():
            if len(open_ids[client]) < least:
                origin = (client, next(numbers), rng.choice([0, 0, -5, 5]))
                for _ in range(rng.randint(1, least)):
                    size, reply = rng.choice(sizes[client]), rng.randint(1, reply_tokens)
                    open_ids[client].add(rig.add(size, reply, *origin))
        ended_before = len(rig.ended)
        rig.step()
        for id_ in rig.ended[ended_before:]:
            open_ids[client := rig.requests[id_].origin.client].remove(id_)
            advanced_at[client] = rig.steps
        assert rig.steps - min(advanced_at.values()) <= bound_steps
    rig.finish()
    assert len(rig.ended) == len(rig.requests)
    assert rig.engine.stats().kv_used_tokens == 0


MODEL = Model(100 * MIB, MIB, 64, SchedulerConfig(PAGE, 64 * PAGE, 16, 512), queue_seconds=1)


@pytest.fixture
def machine():
    with simulated_machine(GIB) as machine:
        yield machine


def chat(client, group, max_tokens=5, length=8):
    return Request(tokens(length, group), max_tokens, origin=Origin(client, group))


@pytest.mark.parametrize(("count", "requests"), [(2000, 2000), (128, 1)], ids=["chats", "one completion"])
def test_a_client_that_advances_is_not_timed_out(machine, count, requests):
    instance, began_at = machine.add("model", replace(MODEL, step_seconds=0.1)), machine.now
    calls = [instance.send(chat("", number % requests, 4)) for number in range(count)]
    machine.finish()
    assert {call.outcome for call in calls} == {"length"}
    assert machine.now - began_at > 3 * MODEL.queue_seconds


@pytest.mark.parametrize(
    ("places", "length", "cause", "not_cause"),
    [(1, 8, "--max-num-seqs", "memory"), (16, 1500, "waiting for memory", "--max-num-seqs")],
)
def test_a_client_that_gets_no_turn_is_told_why(machine, places, length, cause, not_cause):
    instance = machine.add("model", replace(MODEL, limits=replace(MODEL.limits, max_num_seqs=places)))
    holder = instance.send(chat("a", 0, 200, length))
    machine.run(0.5)
    refused = instance.send(chat("b", 1, 5, length))
    machine.run(0.9)
    assert refused.outcome is None
    machine.finish()
    assert holder.outcome == "length"
    assert "within 1 s (--queue-timeout)" in refused.failure
    assert cause in refused.failure
    assert not_cause not in refused.failure


@pytest.mark.parametrize("within_a_step", [False, True])
def test_an_hour_of_suspension_ends_no_request(machine, within_a_step):
    """The monotonic clock runs on while a process is stopped. Here the date jumps with it."""
    instance = machine.add("model", replace(MODEL, limits=replace(MODEL.limits, max_num_seqs=1)))
    calls = [instance.send(chat(client, number, 10)) for number, client in enumerate("aab")]
    machine.run(1, until=lambda: calls[0].tokens)
    if within_a_step:
        slowdowns = iter([3600 / MODEL.step_seconds])
        instance.slowdown = lambda step: next(slowdowns, 1)
    else:
        machine.now += 3600
    machine.finish(seconds=4000)
    assert [call.outcome for call in calls] == ["length"] * 3


@pytest.mark.parametrize("length", [8, 600], ids=["waiting for places", "waiting for memory"])
def test_the_work_of_a_step_does_not_grow_with_the_queue(machine, length):
    def calls_made(waiting):
        instance = machine.add("model", replace(MODEL, queue_seconds=300))
        machine.run(1, until=lambda: instance.engine)
        requests = [chat("ab"[number % 2], number, 6, length) for number in range(waiting + 40)]
        for request in requests[:waiting]:
            instance.send(request)
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            for request in requests[waiting:]:
                instance.send(request)
                instance.act()
        finally:
            sys.setprofile(None)
        instance.kill()
        return next(counter)

    assert calls_made(4096) < 1.1 * calls_made(200)
