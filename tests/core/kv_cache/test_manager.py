"""Snapshots and the disk tier, under the real engine, with real files and threads that the test drives."""

import errno
import os
import random
import shutil
import tempfile
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.disk.disk import Disk
from mlxserve.core.kv_cache.disk.files import PageFiles
from mlxserve.core.kv_cache.disk.space import Space, bound_bytes, files_of, model_folders
from mlxserve.core.kv_cache.disk.tier import DiskTier
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.memory.elastic import ElasticEngine, EngineDeps
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.request import Origin, Request
from mlxserve.core.scheduler import request_queue
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.core.sequence import Sequence
from mlxserve.core.units import GIB, MIB
from tests.core.simulated_runner import expected_tokens
from tests.core.stateful_runner import StatefulRunner
from tests.core.test_engine import PAGE, prompt

PAGE_BYTES = 8
KINDS = {
    "paged": {},
    "recurrent": {"snapshot_pages": 3, "has_state": True},
    "windowed": {"snapshot_pages": 2, "has_state": True, "private_pages": True},
    "private": {"snapshot_pages": 1, "private_pages": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as home:
        yield Path(home) / "kv"


def fingerprint(model):
    return model.encode().ljust(16).hex()


class Rig:
    """One engine. Its disk does a job only when the test lets it."""

    def __init__(
        self, folder, kind="paged", pages=64, overlaps=False, swap=MIB, buffer=4, model="m", **limits
    ):
        defaults = {"max_model_len": pages * PAGE, "max_num_seqs": 8, "max_step_tokens": 16}
        self.limits = SchedulerConfig(PAGE, **defaults | KINDS[kind] | limits)
        self.runner, self.pool = StatefulRunner(self.limits, overlaps), PagePool(pages, 2)
        self.jobs, self.now, self.requests, self.outputs = deque(), 0.0, [], defaultdict(list)
        self.files = PageFiles(folder, fingerprint(model), model)
        self.disk = Disk(
            self.files, Space(folder, swap), PAGE_BYTES, buffer, lambda _: self, lambda: self.now
        )
        self.tier = DiskTier(self.disk, self.pool, self.runner) if swap else None
        self.tiers = [self.tier] if self.tier else []
        self.engine = Engine(Scheduler(self.limits, self.pool, self.runner, self.tier), self.runner)

    def submit(self, job, *arguments):
        self.jobs.append((future := Future(), job, arguments))
        return future

    def tick(self, jobs=99):
        self.now += 0.1
        for _ in range(min(jobs, len(self.jobs))):
            future, job, arguments = self.jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(*arguments))
                except OSError as error:
                    future.set_exception(error)
        for tier in self.tiers:
            tier.work(is_idle=not self.engine.busy)
        self.take(self.engine.advance())

    def take(self, events):
        for id_, output in events:
            self.outputs[id_].append(output)

    def add(self, request):
        self.requests.append(request)
        self.engine.add(len(self.requests) - 1, request)
        return len(self.requests) - 1

    def drain(self):
        for _ in range(10_000):
            if not (self.engine.busy or any(tier.spill.is_busy for tier in self.tiers)):
                return
            self.tick()
        pytest.fail("the engine never became idle")

    def check(self, id_):
        expected = expected_tokens(self.requests[id_], self.limits.max_model_len)
        assert [output.token for output in self.outputs[id_]] == expected
        return self.outputs[id_][0].cached_tokens

    def ask(self, tokens, max_tokens=3, **fields):
        """How much came from the cache."""
        id_ = self.add(Request(tokens, max_tokens, **fields))
        self.drain()
        return self.check(id_)


def paths(folder):
    return sorted(Path(file.path) for each in model_folders(folder) for file in files_of(each))


def damage(path, rng):
    data = path.read_bytes()
    at = rng.randrange(len(data) or 1)
    flipped = data[:at] + bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :]
    path.write_bytes(rng.choice([data[:at], flipped, bytes(len(data))]))


@every_kind
@pytest.mark.parametrize("seed", range(int(os.environ.get("MLXSERVE_TEST_SEEDS", 25))))
def test_random_traffic_with_restarts_and_damage_gets_the_right_tokens(folder, kind, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(request_queue, "GRACE_STEPS", rng.choice([2, 64]))
    pages, history = rng.randint(4, 30), []
    for _ in range(2):
        shape = {"max_num_seqs": rng.randint(1, 5), "max_step_tokens": rng.randint(1, 20)}
        swap = rng.choice([0, 600, MIB, MIB])
        rig = Rig(folder, kind, pages, rng.random() < 0.5, swap, rng.randint(1, 8), **shape)
        cancelled = set()
        for _ in range(100):
            if rng.random() < 0.2:
                tokens = prompt(rng.randint(1, pages * PAGE - 1), salt=rng.randrange(3))
                if history and rng.random() < 0.6:
                    earlier = rng.choice(history)
                    reply = expected_tokens(earlier, pages * PAGE)[: rng.choice([0, 99])]
                    tokens = (*earlier.prompt, *reply, *[9] * rng.randrange(3))[: pages * PAGE - 1]
                ends = tuple(rng.sample(range(1, len(tokens) + 1), rng.randint(0, min(len(tokens), 2))))
                origin = Origin(rng.choice("aab"), rng.randrange(4)) if seed % 3 else Origin()
                request = Request(tokens, rng.randint(1, 20), message_ends=ends, origin=origin)
                history.append(replace(request, prompt_logprobs=0) if rng.random() < 0.1 else request)
                rig.add(history[-1])
            if rig.requests and rng.random() < 0.04:
                cancelled.add(id_ := rng.randrange(len(rig.requests)))
                rig.engine.cancel(id_)
            if rng.random() < 0.03:
                rig.take(rig.engine.shrink(rng.randint(0, rig.pool.allocated_pages)))
            if rng.random() < 0.03 and (files := paths(folder)):
                damage(rng.choice(files), rng)
            rig.tick(rng.randrange(6))
        rig.drain()
        for id_ in set(range(len(rig.requests))) - cancelled:
            rig.check(id_)
        assert rig.pool.used_pages == 0


@every_kind
def test_a_restarted_engine_prefills_nothing_twice_and_writes_nothing_twice(folder, kind):
    assert Rig(folder, kind).ask(prompt(101)) == 0
    before = {path: path.stat().st_ino for path in paths(folder)}
    rig = Rig(folder, kind)
    assert rig.ask(prompt(101)) == 100
    assert {path: path.stat().st_ino for path in before} == before
    assert rig.ask(prompt(101)) == 100
    stats = rig.engine.stats()
    assert (stats.cached_tokens_total, stats.disk_hit_tokens_total) == (200, 100)


@pytest.mark.parametrize("kind", ["recurrent", "windowed", "private"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_turn_reuses_the_whole_prompt_before_it_and_the_reply_if_that_is_kept(folder, kind, overlaps):
    rig = Rig(folder, kind, overlaps=overlaps, swap=0)
    rig.ask(first := prompt(22), 9)
    assert rig.ask((*first, 99, 98)) == 22
    assert rig.ask((*first, *expected_tokens(rig.requests[0], 999), 99)) >= 30


def test_a_template_that_drops_its_generation_prompt_resumes_at_the_message_end(folder):
    rig = Rig(folder, "recurrent", swap=0)
    rig.ask((*prompt(21), 201, 202, 203), message_ends=(21,))
    assert rig.ask((*prompt(21), 201, 5, 6)) == 21


def test_a_prefix_at_which_two_prompts_part_serves_the_third(folder):
    rig = Rig(folder, "recurrent", swap=0)
    assert [rig.ask((*prompt(40), *prompt(9, salt))) for salt in (1, 2, 3)] == [0, 0, 40]


def test_copies_of_a_prompt_wait_for_one_snapshot(folder):
    rig = Rig(folder, "recurrent", swap=0)
    ids = [rig.add(Request(prompt(41), 2)) for _ in range(3)]
    rig.drain()
    assert [rig.check(id_) for id_ in ids] == [0, 40, 40]


@every_kind
def test_a_cancelled_prefill_resumes_from_the_disk(folder, kind):
    rig = Rig(folder, kind)
    rig.add(Request(prompt(100), 1))
    for _ in range(3):
        rig.tick()
    rig.engine.cancel(0)
    rig.drain()
    assert Rig(folder, kind).ask(prompt(100)) == 48


@every_kind
def test_a_sequence_that_a_shrinking_pool_preempts_resumes_from_the_disk(folder, kind):
    rig = Rig(folder, kind, buffer=16)
    rig.add(Request(prompt(100), 20))
    while len(rig.outputs[0]) < 4:
        rig.tick()
    rig.take(rig.engine.shrink(0))
    rig.drain()
    rig.check(0)
    assert rig.engine.stats().preemptions_total == 1
    assert rig.engine.stats().prefill_tokens_total <= 100 + 2 * PAGE


def test_a_state_that_a_shrinking_pool_preempts_resumes_where_it_was(folder):
    rig = Rig(folder, "recurrent", buffer=16)
    rig.add(Request(prompt(100), 1))
    for _ in range(3):
        rig.tick()
    rig.take(rig.engine.shrink(0))
    rig.drain()
    rig.check(0)
    assert (rig.engine.stats().preemptions_total, rig.engine.stats().prefill_tokens_total) == (1, 100)


def test_steps_stay_short_while_pages_come_from_the_disk(folder):
    Rig(folder).ask(prompt(101))
    rig = Rig(folder, pages=512, max_step_tokens=256, step_seconds=0.2)
    collect, counts = rig.runner.collect, []
    rig.engine.before_launch = lambda steps: counts.append(sum(chunk.count for chunk in steps[-1].chunks))
    rig.runner.collect = lambda: replace(collect(), seconds=counts[-1] / 100)
    rig.add(Request(prompt(1000, salt=1), 1))
    for _ in range(3):
        rig.tick()
    alone = counts[-1]
    rig.add(Request(prompt(101), 1))
    for _ in range(3):
        rig.tick()
    assert counts[-1] < alone / 2


@every_kind
def test_what_is_embedded_is_not_written(folder, kind):
    Rig(folder, kind).ask(prompt(101), 1, embeds=True)
    assert not paths(folder)


def test_others_go_on_while_the_disk_is_slow_and_a_stalled_disk_is_given_up(folder, caplog):
    Rig(folder).ask(prompt(101))
    rig = Rig(folder)
    waiting, other = rig.add(Request(prompt(101), 3)), rig.add(Request(prompt(90, salt=1), 3))
    for _ in range(20):
        rig.tick(jobs=0)
    assert (len(rig.outputs[waiting]), len(rig.outputs[other])) == (0, 3)
    while rig.engine.busy:
        rig.tick(jobs=0)
    assert rig.check(waiting) == 0
    assert "does not answer" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_file_costs_what_follows_it_and_is_written_again(folder, seed):
    Rig(folder).ask(prompt(101))
    key = Sequence(0, Request(prompt(101), 1), 999, 0).key(10, PAGE)
    damage(folder / "v1" / fingerprint("m") / key.hex(), random.Random(seed))
    assert [Rig(folder).ask(prompt(101)) for _ in range(2)] == [10 * PAGE, 100]


def test_one_recomputation_mends_every_damaged_file(folder):
    Rig(folder).ask(prompt(101))
    for path in paths(folder):
        path.write_bytes(b"")
    assert [Rig(folder).ask(prompt(101)) for _ in range(2)] == [0, 100]


def test_files_of_another_model_or_salt_never_hit_even_when_copied(folder):
    Rig(folder).ask(prompt(101), cache_salt="a")
    shutil.copytree(folder / "v1" / fingerprint("m"), folder / "v1" / fingerprint("other"))
    assert Rig(folder, model="other").ask(prompt(101), cache_salt="a") == 0
    rig = Rig(folder)
    assert [rig.ask(prompt(101), cache_salt=salt) for salt in ("a", "b", "", "b")] == [100, 0, 0, 100]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_is_reported_once_and_tried_again(folder, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    rig = Rig(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        assert [rig.ask(prompt(101)) for _ in range(2)] == [0, 100]
    assert caplog.text.count(os.strerror(code)) == 1
    assert not paths(folder)
    rig.now += 60
    rig.ask(prompt(101))
    assert Rig(folder).ask(prompt(101)) == 100


def test_a_disk_that_fills_up_is_given_room_and_is_used_again_once_it_has_some(folder, monkeypatch, caplog):
    rig = Rig(folder)
    rig.ask(prompt(101, salt=1))
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage("/")._replace(free=0)
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        rig.ask(prompt(101, salt=2))
    assert caplog.text.count("nearly full") == 1
    assert not paths(folder)
    rig.now += 60
    rig.ask(prompt(101))
    assert Rig(folder).ask(prompt(101)) == 100


def test_writes_that_wait_behind_a_failed_one_are_not_tried(folder):
    def refuse(key, *arguments):
        tried.append(key)
        raise OSError(errno.EROFS, "read-only")

    rig, tried = Rig(folder), []
    rig.files.write = refuse
    for key in (b"a", b"b", b"c"):
        rig.disk.write(key, [b"page"], 0)
    for _ in range(5):
        rig.tick(jobs=1)
    assert (tried, rig.disk.unwritten_pages, rig.disk.is_writing) == ([b"a"], 0, False)


def test_a_start_brings_the_folder_within_its_bound_and_passes_over_a_stray_folder(folder):
    Rig(folder).ask(prompt(101))
    (stray := folder / "v1" / fingerprint("m") / ("0" * 32)).mkdir()
    os.utime(stray, (0, 0))
    Rig(folder, swap=400).tick()
    assert 0 < sum(path.stat().st_size for path in paths(folder)) <= 400


@every_kind
def test_nothing_of_a_failed_sequence_is_kept(folder, kind):
    rig = Rig(folder, kind)
    rig.add(Request(prompt(101), 50))
    while len(rig.outputs[0]) < 20:
        rig.tick()
    collect = rig.runner.collect
    rig.runner.collect = lambda: replace(collect(), failures={0: "not a number"})
    rig.drain()
    rig.runner.collect = collect
    assert not paths(folder)
    assert rig.ask(prompt(101)) == 0


def test_two_writers_stay_within_the_bound_and_keep_what_was_used_last(folder):
    rigs = [Rig(folder, swap=8000, model=model) for model in "ab"]
    for salt in range(1, 30):
        rigs[salt % 2].ask(prompt(101, salt))
        rigs[0].ask(prompt(101))
        assert sum(path.stat().st_size for path in paths(folder)) <= 8000
    assert Rig(folder, model="a").ask(prompt(101)) == 100
    assert Rig(folder, model="b").ask(prompt(101, 1)) == 0


def test_freed_memory_is_released_once_the_last_page_is_written(folder):
    rig, files_at_release = Rig(folder), []
    tenant = Tenant(Ledger(folder.parent), Entry(pid=os.getpid(), name="m", limit_bytes=GIB), lambda: rig.now)
    assert tenant.hold_fixed(MIB, PAGE_BYTES)
    around = EngineDeps(
        tenant,
        clock=lambda: rig.now,
        disk=rig.disk,
        release_freed_memory=lambda: files_at_release.append(len(paths(folder))),
    )
    rig.tier, rig.engine = None, ElasticEngine(rig.runner, rig.limits, 64, PAGE_BYTES, around)
    for salt in range(2):
        rig.add(Request(prompt(10 * PAGE, salt), 1))
        for _ in range(60):
            rig.tick(jobs=1)
    assert files_at_release == [10, 20]


def test_files_are_private_and_what_a_killed_writer_left_is_removed(folder):
    Rig(folder).ask(prompt(9))
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))
    (left := folder / "v1" / fingerprint("m") / "tmpabcd_123.tmp").write_bytes(b"MLXS")
    os.utime(left, (0, 0))
    Rig(folder).ask(prompt(9, salt=1))
    assert not left.exists()


@pytest.mark.parametrize(
    ("free", "asked", "bound"), [(900, None, 32), (48, None, 10), (48, 100, 40), (48, 1, 1), (7, 1, 0)]
)
def test_the_bound_respects_free_disk(folder, monkeypatch, free, asked, bound):
    usage = shutil.disk_usage("/")._replace(total=1000 * GIB, free=free * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert bound_bytes(folder, asked and asked * GIB, 0) == bound * GIB


def test_format_1_keeps_its_names_and_its_bytes(folder):
    key = Sequence(0, Request((1, 2, 3, 4, 5), 1, cache_salt="s"), 9, 0).snapshot_key(5, PAGE)
    (own := folder / "v1" / "m").mkdir(parents=True)
    (own / "a156c49be160994b106e3efec463a947").write_bytes(
        bytes.fromhex("4d4c58534b563031d3341de90200000003000000050000006f6e656f74686572")
    )
    assert PageFiles(folder, "m", "m").read(key, 2, PAGE_BYTES) == [b"one", b"other"]
    assert PageFiles(folder, "m", "m").read(key, 3, PAGE_BYTES) is None
