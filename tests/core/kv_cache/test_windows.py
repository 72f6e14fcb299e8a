"""Two pools under one budget, with the real engine, disk tiers and ledger over a runner without tensors."""

import os
import random
from dataclasses import replace
from fractions import Fraction

import pytest

from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.disk.disk import Disk
from mlxserve.core.kv_cache.disk.files import PageFiles
from mlxserve.core.kv_cache.disk.space import Space
from mlxserve.core.kv_cache.disk.tier import DiskTier
from mlxserve.core.kv_cache.window import Window, pages_for, tokens_within
from mlxserve.core.request import Origin, Request
from mlxserve.core.scheduler import request_queue
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.core.units import MIB
from tests.core.kv_cache import test_manager
from tests.core.kv_cache.test_manager import Rig, damage, fingerprint, paths
from tests.core.memory import test_sharing
from tests.core.simulated_runner import expected_tokens
from tests.core.test_engine import PAGE, prompt
from tests.core.windowed_runner import WindowedRunner

folder, machine = test_manager.folder, test_sharing.machine
SEEDS = range(int(os.environ.get("MLXSERVE_TEST_SEEDS", 40)))


def window_of(tokens=8, cost=5, chunk_tokens=8, page_tokens=PAGE):
    return Window(tokens, 1, Fraction(cost), page_tokens, chunk_tokens)


class WindowRig(Rig):
    def __init__(self, folder, window, pages, overlaps=False, swap=MIB, **limits):
        limits |= {"window": window, "max_model_len": tokens_within(pages, PAGE, window)}
        super().__init__(folder, "paged", 9999, overlaps, swap, **limits | {"window": None})
        self.limits = replace(self.limits, window=window)
        self.runner, self.pool = WindowedRunner(self.limits, overlaps), type(self.pool)(pages, 1)
        self.tier = DiskTier(self.disk, self.pool, self.runner) if swap else None
        files = PageFiles(folder, fingerprint("windows"), "m")
        disk = (
            Disk(files, Space(folder, swap), 4 * PAGE, 4, lambda _: self, lambda: self.now) if swap else None
        )
        scheduler = Scheduler(self.limits, self.pool, self.runner, self.tier, self.runner.window_store, disk)
        self.engine, self.groups = Engine(scheduler, self.runner), scheduler.groups
        self.tiers = self.groups.tiers

    @property
    def real_pages(self):
        return self.runner.pool_pages + self.runner.window_store.pool_pages * self.limits.window.page_cost


@pytest.mark.parametrize("seed", range(20))
def test_a_length_fits_in_the_pages_that_it_needs_and_no_longer_one_does(seed):
    rng = random.Random(seed)
    window = window_of(
        rng.randint(1, 40), Fraction(rng.randint(1, 30), rng.randint(1, 7)), rng.randint(1, 30)
    )
    for pages in range(300):
        tokens = tokens_within(pages, PAGE, window)
        assert pages_for(tokens, PAGE, window) <= pages < pages_for(tokens + 1, PAGE, window)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic_gets_the_right_tokens_within_one_budget(folder, seed, monkeypatch):
    rng, history = random.Random(seed), []
    monkeypatch.setattr(request_queue, "GRACE_STEPS", rng.choice([2, 64]))
    window = window_of(rng.randint(1, 20), rng.choice([Fraction(1, 3), 1, Fraction(7, 2), 10]))
    for _ in range(2):
        shape = {"max_num_seqs": rng.randint(1, 5), "max_step_tokens": rng.randint(1, 30)}
        shape |= {"ngram_drafts": rng.random() < 0.5, "draft_model": rng.random() < 0.2}
        shape |= {"prefix_caching": rng.random() < 0.9}
        window = replace(window, chunk_tokens=min(shape["max_step_tokens"], 8))
        pages = pages_for(rng.randint(8, 120), PAGE, window) + rng.choice([0, 0, 5, 200])
        rig = WindowRig(folder, window, pages, rng.random() < 0.5, rng.choice([0, 900, MIB, MIB]), **shape)
        longest, cancelled = min(rig.limits.max_model_len - 1, 150), set()
        for _ in range(150):
            if rng.random() < 0.15:
                tokens = prompt(rng.randint(1, longest), salt=rng.randrange(3))
                if history and rng.random() < 0.6:
                    earlier = rng.choice(history)
                    reply = expected_tokens(earlier, 999)[: rng.choice([0, 5, 99])]
                    tokens = (*earlier.prompt, *reply, *[9] * rng.randrange(3))[:longest]
                ends = tuple(rng.sample(range(1, len(tokens) + 1), rng.randint(0, min(len(tokens), 2))))
                origin = Origin(rng.choice("aab"), rng.randrange(4)) if seed % 3 else Origin()
                request = Request(tokens, rng.randint(1, 40), message_ends=ends, origin=origin)
                history.append(replace(request, prompt_logprobs=0) if rng.random() < 0.1 else request)
                rig.add(history[-1])
            if rig.requests and rng.random() < 0.03:
                cancelled.add(id_ := rng.randrange(len(rig.requests)))
                rig.engine.cancel(id_)
            if rng.random() < 0.03:
                rig.take(rig.engine.shrink(size := rng.randint(0, rig.groups.allocated_pages)))
                assert rig.real_pages <= size
            if rng.random() < 0.02 and (files := paths(folder)):
                damage(rng.choice(files), rng)
            rig.tick(rng.randrange(6))
            assert rig.real_pages <= pages
        rig.drain()
        for id_ in set(range(len(rig.requests))) - cancelled:
            rig.check(id_)
        assert rig.groups.used_pages == 0


def test_a_restarted_engine_resumes_at_the_end_of_a_prompt_and_of_its_reply(folder):
    first = Request(prompt(101), 30)
    assert WindowRig(folder, window_of(), 400).ask(first.prompt, 30) == 0
    assert WindowRig(folder, window_of(), 400).ask((*first.prompt, 99)) == 100
    assert WindowRig(folder, window_of(), 400).ask((*first.prompt, *expected_tokens(first, 999))) == 128


def test_a_prefix_at_which_two_prompts_part_serves_the_third_when_no_other_window_was_kept(folder):
    rig = WindowRig(folder, window_of(), 9999, swap=0)
    reused = [rig.ask((*prompt(400), *prompt(900, salt))) for salt in (1, 2, 3)]
    assert reused[2] == 400
    assert rig.real_pages < 1300 / PAGE * 6


def test_copies_of_a_prompt_are_read_once(folder):
    rig = WindowRig(folder, window_of(), 9999, swap=0)
    ids = [rig.add(Request(prompt(201), 3)) for _ in range(4)]
    rig.drain()
    assert sorted(map(rig.check, ids)) == [0, 200, 200, 200]


def test_many_short_requests_and_one_long_one_each_get_the_whole_budget(folder):
    window = window_of()
    rig = WindowRig(folder, window, pages_for(900, PAGE, window), swap=0)
    for _ in range(2):
        ids = [rig.add(Request(prompt(9, salt), 30)) for salt in range(8)]
        rig.drain()
        assert [rig.check(id_) < 9 for id_ in ids] == [True] * 8
        assert len(rig.runner.steps[-10].chunks) == 8
        rig.ask(prompt(880, len(rig.requests)), 20)
    assert rig.engine.stats().preemptions_total == 0


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_engines_with_windows_share_a_machine(machine, seed):
    rng, page = random.Random(seed), test_sharing.PAGE
    for index in range(rng.randint(1, 3)):
        window = window_of(rng.choice([16, 128]), rng.choice([Fraction(1, 2), 1, 5]), 200, page)
        limits = replace(test_sharing.SMALL.limits, max_step_tokens=200, window=window)
        limits = replace(limits, max_model_len=limits.tokens_within(660), max_num_seqs=rng.randint(1, 8))
        model = replace(test_sharing.SMALL, fixed_bytes=rng.randint(50, 200) * MIB, limits=limits)
        machine.add(f"model {index}", replace(model, unloadable=index > 1, overlaps=rng.random() < 0.5))
    for _ in range(20):
        pages = rng.choice([1, 30, 150, 300]) * rng.uniform(0.5, 1)
        rng.choice(machine.instances).send(test_sharing.request(pages, rng.randint(1, 40), rng.randrange(4)))
        machine.run(rng.choice([0, 0.1, 1]))
    machine.finish(seconds=300)
    assert {call.outcome for each in machine.instances for call in each.calls.values()} == {"length"}
