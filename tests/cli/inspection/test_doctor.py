import json
import sys
from dataclasses import replace

import mlx.core as mx
import pytest

from mlxserve.cli.inspection import doctor
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.memory.thrash_detector import SystemStats
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime import checkup
from tests.product.fake_mac import FakeMac
from tests.product.support import run_command
from tests.support import ON_MAC

on_linux = pytest.mark.skipif(ON_MAC, reason="needs the CPU kernels, or fakes a Mac")
MAC = DeviceInfo("Mac", True, 12 * GIB, memory_bytes=16 * GIB)


def examined(folder, environment):
    """The checks by name, and the names of those that failed."""
    result = run_command(folder, "doctor", "--json", environment=environment)
    report = json.loads(result.stdout)
    failed = [check["name"] for check in report["checks"] if check["status"] == "failed"]
    assert (result.returncode, report["ok"]) == ((1, False) if failed else (0, True))
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")
    return {check["name"]: check for check in report["checks"]}, failed


def test_a_sound_machine_passes(command):
    result = command("doctor")
    assert result.exit_code == 0, result.stdout
    for name in ("device", "limits", "kernels", "pool copies", "state folder", "instances"):
        assert f"ok       {name}" in result.stdout
    assert "ms with a pool of" in result.stdout


@on_linux
def test_unusable_kernels_and_state_folder_fail(tmp_path):
    (tmp_path / "home").write_text("a file")
    checks, failed = examined(tmp_path, {"MLXSERVE_CPU_ISA": "abacus"})
    assert failed == ["kernels", "state folder"]
    assert "abacus" in checks["kernels"]["detail"]


@on_linux
@pytest.mark.metal
def test_a_sound_mac_passes_even_if_its_memory_cannot_be_read(tmp_path):
    mac = FakeMac(tmp_path, free_percent=None)
    checks, failed = examined(tmp_path, mac.environment)
    assert not failed
    assert "Metal kernels agree" in checks["kernels"]["detail"]
    assert checks["wiring"]["status"] == "ok"
    *wired, unwired = [call["limit"] for call in mac.calls("wire")]
    assert (min(wired) > 0, unwired) == (True, 0)
    assert "an unknown amount of swap" in checks["memory"]["detail"]


@on_linux
@pytest.mark.metal
def test_an_old_mac_with_wrong_kernels(tmp_path):
    mac = FakeMac(tmp_path, kernel_prefix="return;\n", macos="14.7")
    checks, failed = examined(tmp_path, mac.environment)
    assert failed == ["kernels"]
    assert checks["wiring"]["status"] == "warning"
    assert not mac.calls("wire")


@on_linux
def test_a_wrong_cpu_kernel_fails():
    class Wrong(CpuOps):
        def swiglu(self, *arguments):
            return super().swiglu(*arguments) * 1.01

    assert checkup.cpu_kernels_check(Wrong(mx.float32)).status == "failed"


def test_a_step_that_copies_the_pool_fails(monkeypatch):
    monkeypatch.setattr(checkup, "_LARGE_POOL_TOKENS", 2048)

    class KeepsAView(MlxOps):
        def submit(self, outputs, caches):
            super().submit(outputs, caches)
            self.views = [cache.slots[:1] for cache in caches]
            mx.eval(self.views)

    copies = [next(checkup.pool_checks(ops(mx.float32), lambda: None)) for ops in (MlxOps, KeepsAView)]
    assert [check.status for check in copies] == ["ok", "failed"]


def test_refused_wiring_fails():
    class Refusing:
        info, cannot_wire = MAC, None

        def wire(self):
            raise ValueError("no")

    assert "--no-wire" in checkup.wiring_check(Refusing()).remedy


def test_warnings_come_only_with_cause():
    engine = Entry("a", pid=7, server_pid=6, limit_bytes=2 * GIB, fixed_bytes=GIB)
    sound = [
        checkup.limits_check(MAC),
        checkup.step_time_check(0.0002, 0.0005),
        checkup.step_time_check(0.010, 0.012),
        doctor.memory_check(SystemStats(8 * GIB, swap_bytes=GIB)),
        doctor.memory_check(SystemStats(8 * GIB, swap_bytes=None)),
        doctor.instances_check(LedgerState((engine,))),
    ]
    assert {check.status for check in sound} == {"ok"}
    remedies = [
        (checkup.limits_check(replace(MAC, limit_bytes=15 * GIB)), "wired_limit_mb=14336"),
        (checkup.step_time_check(0.002, 0.010), "--kv-cache-memory"),
        (doctor.memory_check(SystemStats(8 * GIB, under_pressure=True)), "Close other programs"),
        (doctor.memory_check(SystemStats(2 * GIB, swap_bytes=9 * GIB)), "Close other programs"),
        (doctor.memory_check(SystemStats(None, swap_bytes=None)), "runs without that figure"),
        (doctor.instances_check(LedgerState((engine,), stopped=frozenset("a"))), "kill -CONT 7"),
        (doctor.instances_check(LedgerState(unreadable=frozenset("b"))), "restart"),
        (doctor.instances_check(LedgerState((engine,) * 3)), "Stop one"),
    ]
    for check, words in remedies:
        assert check.status == "warning"
        assert words in check.remedy


@pytest.mark.parametrize(
    ("ending", "symptom"),
    [
        ("time.sleep(600)", "did not finish in 2 s"),
        ("os.kill(os.getpid(), 9)", "Killed"),
        ("1 / 0", "ZeroDiv"),
    ],
)
def test_a_child_that_hangs_or_dies_fails_and_its_findings_are_kept(ending, symptom, monkeypatch):
    line = json.dumps({"name": "device", "status": "ok", "detail": ""})
    script = f"import os, time; print('noise'); print({line!r}, flush=True); {ending}"
    monkeypatch.setattr(doctor, "CHECKUP_COMMAND", (sys.executable, "-c", script))
    monkeypatch.setattr(doctor, "TIME_LIMIT_SECONDS", 2)
    found, failure = doctor.engine_checks()
    assert (found.name, failure.status) == ("device", "failed")
    assert symptom in failure.detail
