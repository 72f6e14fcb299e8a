import signal

import pytest

from mlxserve.core.ranks import GROUP_LOST, Host, RankSettings
from mlxserve.supervisor import exit_cause, watchdog
from mlxserve.supervisor.timeouts import Timeouts

ABORT = "libc++abi: terminating due to uncaught exception of type std::runtime_error: "
FAILED = "[METAL] Command buffer execution failed: "


@pytest.mark.parametrize(
    ("status", "last_line", "was_short", "expected"),
    [
        (-signal.SIGKILL, "", False, (True, False)),
        (-signal.SIGKILL, "", True, (False, True)),
        (-signal.SIGTERM, "MemoryError", True, (True, False)),
        (-signal.SIGSEGV, "", True, (False, False)),
        (-signal.SIGABRT, f"{ABORT}{FAILED}Insufficient Memory", False, (False, True)),
        (1, "RuntimeError: [malloc] Unable to allocate 4096 bytes.", False, (False, True)),
        (1, f"{FAILED}GPU Hang Error (kIOGPUCommandBufferCallbackErrorHang)", False, (False, False)),
        (1, f"{FAILED}Discarded (kIOGPUCommandBufferCallbackErrorInnocentVictim)", False, (True, False)),
    ],
)
def test_diagnosis(status, last_line, was_short, expected):
    found = exit_cause.diagnose(status, last_line, was_short)
    assert (found.is_from_outside, found.lacked_memory) == expected


def test_one_rank_is_named_whichever_was_lost():
    ranks, other = RankSettings((Host("mac1"), Host("mac2"))), "rank 1 on mac2 was lost: it left"
    killed = exit_cause.diagnose(-signal.SIGKILL, "", False)
    assert killed.in_group(ranks).cause.startswith("rank 0 on mac1 was lost: it was ended")
    assert exit_cause.diagnose(GROUP_LOST, other, False).in_group(ranks).cause == other
    assert "rank" not in killed.in_group(None).cause


def test_only_a_new_kill_for_memory_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_cause, "_VMSTAT", path := tmp_path / "vmstat")
    monkeypatch.setattr(exit_cause, "macos_version", lambda: None)
    path.write_text("pgfault 9\noom_kill 3\n")
    witness = exit_cause.OomDetector()
    assert not witness.ran_short()
    path.write_text("pgfault 9\noom_kill 4\n")
    assert witness.ran_short()
    monkeypatch.setattr(exit_cause, "_RECENT_SECONDS", 0)
    assert not witness.ran_short()


@pytest.mark.parametrize(
    ("share_of_core", "slowest_seconds", "check_every_seconds", "checks"),
    [(0, 0, 1, 21), (1, 0, 1, 61), (0, 10, 1, 41), (1, 100, 1, 301), (0, 0, 3600, 21)],
    ids=["frozen", "spinning", "slow", "very slow", "asleep"],
)
def test_how_long_an_engine_may_owe_a_step(
    monkeypatch, share_of_core, slowest_seconds, check_every_seconds, checks
):
    count = 0
    monkeypatch.setattr(watchdog.time, "monotonic", lambda: count * check_every_seconds)
    watch = watchdog.Watchdog(Timeouts(), slowest_seconds)
    while not watch.check(watchdog.Activity(share_of_core * count), is_loading=False):
        count += 1
    assert count == checks


def test_an_engine_that_is_kept_from_the_processor_is_not_frozen():
    watch = watchdog.Watchdog(Timeouts())
    watch.seconds = 30
    assert watch.check(watchdog.Activity(is_crowded=True), is_loading=False) is None
    assert watch.check(watchdog.Activity(), is_loading=False).is_stall


def test_an_engine_that_waits_for_its_gpu_is_not_frozen():
    watch = watchdog.Watchdog(Timeouts())
    watch.seconds, watch.is_gpu = 59, True
    assert watch.check(watchdog.Activity(), is_loading=False) is None
    watch.seconds = 61
    assert watch.check(watchdog.Activity(), is_loading=False).is_stall


def test_a_huge_model_may_take_longer_to_wire_and_stay_healthy():
    watch = watchdog.Watchdog(Timeouts())
    watch.seconds = 12
    assert watch.is_unhealthy
    watch.allow_for_wiring(400 * 10**9)
    assert not watch.is_unhealthy
