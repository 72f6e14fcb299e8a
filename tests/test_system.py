"""Readings of the machine that fail, and the power assertion."""

import os
import struct
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from mlxserve import power, system
from mlxserve.core.memory.thrash_detector import SystemStats
from tests.waiting import wait_for


@pytest.mark.parametrize("error", [RuntimeError("array not large enough"), OSError(), psutil.AccessDenied()])
def test_a_failed_reading_is_left_out(monkeypatch, error):
    def fail(*_):
        raise error

    for name in ("virtual_memory", "swap_memory", "cpu_percent"):
        monkeypatch.setattr(psutil, name, fail)
    for name in ("memory_info", "cpu_times", "status"):
        monkeypatch.setattr(psutil.Process, name, fail)
    monkeypatch.setattr(system, "cgroup_memory", lambda: [(2**63 - 4096, 0)])
    monkeypatch.setattr(system, "sysctl", {"kern.memorystatus_vm_pressure_level": 1}.get)
    assert system.SystemStatsReader()() == SystemStats(available_bytes=None, swap_bytes=None)
    assert (system.resident_bytes(), system.cpu_seconds(os.getpid())) == (0, 0)
    assert not system.is_stopped(os.getpid())


def test_other_programs_active_memory_is_reclaimable_on_a_mac_but_not_available(monkeypatch):
    values = {"kern.memorystatus_level": 75, "kern.memorystatus_vm_pressure_level": 2}
    monkeypatch.setattr(system, "sysctl", values.get)
    monkeypatch.setattr(system, "cgroup_memory", list)
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    system_stats = system.SystemStatsReader()()
    assert (system_stats.available_bytes, system_stats.under_pressure) == (1000, True)
    assert system.reclaimable_memory_bytes() == system.total_memory_bytes() * 3 // 4
    monkeypatch.setattr(psutil, "virtual_memory", Mock(side_effect=RuntimeError))
    assert system.available_memory_bytes() == system.total_memory_bytes() * 3 // 8


def test_the_power_assertion_is_one_caffeinate_that_watches_this_process(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(power, "macos_version", lambda: 26)
    monkeypatch.setenv("PATH", str(tmp_path))
    with power.StayAwake():
        assert "may sleep" in caplog.text
    (tmp_path / "caffeinate").write_text(
        f'#!/bin/sh\necho $$ "$@" >>"{tmp_path}/calls"\nexec /bin/sleep 600\n'
    )
    (tmp_path / "caffeinate").chmod(0o755)
    (tmp_path / "calls").touch()
    with power.StayAwake() as awake:
        awake.hold()
        pid, *arguments = wait_for((tmp_path / "calls").read_text).split()
        assert arguments == ["-i", "-w", str(os.getpid())]
        assert psutil.pid_exists(int(pid))
    assert not psutil.pid_exists(int(pid))


def test_on_a_mac_the_held_memory_is_the_physical_footprint_and_the_zones_are_relieved(monkeypatch):
    def proc_pid_rusage(pid, flavor, usage):
        # `rusage_info_v0` has a UUID and then seven 64-bit figures before `ri_phys_footprint`.
        struct.pack_into("Q", usage, 16 + 7 * 8, 12345)
        return status

    calls = []
    library = SimpleNamespace(
        proc_pid_rusage=proc_pid_rusage, malloc_zone_pressure_relief=lambda zone, goal: calls.append(zone)
    )
    monkeypatch.setattr(system, "_C_LIBRARY", library)
    monkeypatch.setattr(system, "resident_bytes", lambda: 99)
    status = 0
    assert system.held_bytes() == 12345
    status = -1
    assert system.held_bytes() == 99
    system.release_freed_memory()
    assert calls == [None]
