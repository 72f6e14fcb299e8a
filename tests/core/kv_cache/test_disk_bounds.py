"""The disk cache's own memory, and what it does without file descriptors."""

import contextlib
import os
import random
import resource
import tracemalloc

import pytest

from mlxserve.core.kv_cache.disk.files import LABEL_NAME
from mlxserve.core.kv_cache.disk.space import Space, expire, files_of
from mlxserve.core.units import MIB
from tests.core.kv_cache.test_manager import Rig, fingerprint, folder, paths  # noqa: F401
from tests.core.test_engine import PAGE


@pytest.mark.parametrize("count", [12_000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dates", [3, 10**9])
def test_a_scan_removes_the_oldest_files_in_memory_that_does_not_grow(folder, count, dates):  # noqa: F811
    (own := folder / "v1" / fingerprint("m")).mkdir(parents=True)
    rng, now_ns = random.Random(0), own.stat().st_mtime_ns
    for number in range(count):
        (path := own / f"{number:032x}").write_bytes(b"12345678")
        os.utime(path, ns=(now_ns - 1000 * rng.randrange(dates),) * 2)
    before = sorted(file.wanted_ns for file in files_of(own))
    tracemalloc.start()
    try:
        Space(folder, 8 * count // 2).make_room(8)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < MIB
    after = sorted(file.wanted_ns for file in files_of(own))
    assert after == before[-len(after) :]
    assert 0.42 * count < len(after) <= count * 7 / 16


def test_prompts_that_are_used_again_do_not_pile_up_behind_a_slow_disk(folder):  # noqa: F811
    rig = Rig(folder)
    tracemalloc.start()
    try:
        for _ in range(60):
            rig.tier.spill.note_wanted([os.urandom(16) for _ in range(1000)])
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held_bytes < 4 * MIB
    rig.drain()
    rig.tier.spill.note_wanted([bytes(16)])
    assert rig.jobs


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_lack_of_file_descriptors_costs_no_request_and_no_file(folder, caplog):  # noqa: F811
    first, second, third = (tuple(range(seed, seed + 6 * PAGE + 1)) for seed in range(3))
    writer = Rig(folder)
    writer.ask(first)
    writer.ask(second)
    written = paths(folder)
    os.utime(written[0].parent, (0, 0))
    rig = Rig(folder)
    with no_descriptors():
        assert rig.ask(first) == 0
        expire(folder)
        with pytest.raises(OSError, match="Too many open files"):
            Space(folder, MIB).make_room(1)
    assert paths(folder) == written
    assert (written[0].parent / LABEL_NAME).exists()
    assert "ulimit -n" in caplog.text
    rig.now += 1
    assert rig.ask(second) == 6 * PAGE
    rig.ask(third)
    assert len(paths(folder)) > len(written)
