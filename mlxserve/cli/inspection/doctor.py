"""The `doctor` command checks this machine, and says what to do about each problem."""

import contextlib
import fcntl
import json
import os
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlxserve.cli.inspection.ps import servers_in, usage
from mlxserve.cli.servers import read_ledger
from mlxserve.core.child_process import module_command, run_child
from mlxserve.core.memory.ledger import Ledger, LedgerState
from mlxserve.core.memory.thrash_detector import SystemStats
from mlxserve.core.status import Check
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import GIB, format_size
from mlxserve.launcher.home import home_folder
from mlxserve.supervisor.process import ENVIRONMENT
from mlxserve.system import SystemStatsReader

TIME_LIMIT_SECONDS = 150.0
CHECKUP_COMMAND = module_command("mlxserve.runtime.checkup")

_TIMING_SECONDS = 60
_LOW_MEMORY_BYTES = GIB
_STATUS_COLUMNS, _NAME_COLUMNS = 9, 15


def run_checks(time_kernels: bool = False) -> list[Check]:
    """Run every check. `time_kernels` also times the Metal kernels, as a model's first start does."""
    return [
        *engine_checks(time_kernels),
        memory_check(SystemStatsReader()()),
        state_check(home_folder()),
        instances_check(read_ledger()),
    ]


def print_checks(checks: Sequence[Check], as_json: bool) -> int:
    """Returns the exit status."""
    failed = sum(check.status == "failed" for check in checks)
    if as_json:
        print(json.dumps(checks_document(checks), indent=2))
    else:
        print(checks_text(checks))
        print(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNo check failed.")
    return 1 if failed else 0


def checks_document(checks: Sequence[Check]) -> dict[str, Any]:
    return {"ok": all(check.status != "failed" for check in checks), "checks": list(map(asdict, checks))}


def checks_text(checks: Sequence[Check]) -> str:
    lines = []
    for check in checks:
        lines.append(
            f"{check.status:<{_STATUS_COLUMNS}}{check.name:<{_NAME_COLUMNS}}{printable_line(check.detail)}"
        )
        if check.remedy:
            lines.append(" " * (_STATUS_COLUMNS + _NAME_COLUMNS) + printable_line(check.remedy))
    return "\n".join(lines)


def engine_checks(time_kernels: bool = False) -> list[Check]:
    """Check the device in a child, since this process never imports MLX. A crash loses no earlier check."""
    limit_seconds = TIME_LIMIT_SECONDS + (_TIMING_SECONDS if time_kernels else 0)
    command = [*CHECKUP_COMMAND, str(home_folder()), *(["--time-kernels"] if time_kernels else [])]
    child = run_child(command, limit_seconds, environment=ENVIRONMENT | dict(os.environ), own_group=True)
    checks = []
    for fields in child.json_lines():
        with contextlib.suppress(TypeError):  # a library's own output
            checks.append(Check(**fields))
    if child.status != 0:
        checks.append(_unfinished(child.status, child.last_error, limit_seconds))
    return checks


def _unfinished(status: int | None, last_error: str, limit_seconds: float) -> Check:
    if status is None:
        detail = f"the checks of the device did not finish in {limit_seconds:g} s"
        return Check("engine", "failed", detail, "Stop other heavy programs, or restart the machine.")
    cause = signal.strsignal(-status) if status < 0 else last_error or f"exit status {status}"
    remedy = "Reinstall mlxserve. If that does not help, report this output."
    return Check("engine", "failed", f"the checks of the device ended early: {cause}", remedy)


def memory_check(stats: SystemStats) -> Check:
    available_bytes, swap_bytes = stats.available_bytes, stats.swap_bytes
    available = "an unknown amount" if available_bytes is None else format_size(available_bytes)
    swap = "an unknown amount" if swap_bytes is None else format_size(swap_bytes)
    detail = f"{available} available, {swap} of swap in use"
    remedy = "Close other programs, or give the server a lower --memory-limit."
    if stats.under_pressure:
        return Check("memory", "warning", f"{detail}, and the system reports memory pressure", remedy)
    if available_bytes is None:
        remedy = "The server runs without that figure, but cannot tell when other programs crowd it."
        return Check("memory", "warning", detail, f"{remedy} Leave them room with --memory-limit.")
    # Swap alone proves nothing: pages stay there long after the shortage that put them there.
    if available_bytes < max(_LOW_MEMORY_BYTES, swap_bytes or 0):
        return Check("memory", "warning", f"only {detail}", remedy)
    return Check("memory", "ok", f"{detail}, no memory pressure")


def state_check(home: Path) -> Check:
    folder = Ledger(home).folder
    remedy = "Set MLXSERVE_HOME to a folder of yours on a local disk, the same for every server."
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as first, open(first.name, "rb") as second:
            first.write(b"doctor")
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return Check("state folder", "ok", f"{home} can be written, and its file locks work")
        cause = "its file locks do not lock"
    except OSError as error:
        cause = error.strerror or str(error)
    return Check("state folder", "failed", f"servers cannot share memory through {home}: {cause}", remedy)


def instances_check(snapshot: LedgerState) -> Check:
    count = len(servers_in(snapshot))
    detail = f"{count} running, holding {usage(snapshot)}" if count else "none is running"
    if stopped := [entry for entry in snapshot.entries if entry.id in snapshot.stopped]:
        pids = " ".join(str(entry.pid) for entry in stopped)
        held = format_size(sum(entry.held_bytes for entry in stopped))
        remedy = f"Resume them with `kill -CONT {pids}`, or end them."
        return Check(
            "instances", "warning", f"{detail}; suspended processes keep {held} from the rest", remedy
        )
    if snapshot.unreadable:
        detail = f"the ledger entries of {len(snapshot.unreadable)} running process(es) are damaged"
        return Check("instances", "warning", detail, "They mend within seconds; if not, restart the servers.")
    if 0 < snapshot.limit_bytes < snapshot.used_bytes:
        remedy = "Stop one of those in `mlxserve ps`, or raise the lowest --memory-limit."
        return Check("instances", "warning", f"{detail}, which is over it", remedy)
    if over := [server for server in servers_in(snapshot) if 0 < server.limit_bytes < server.used_bytes]:
        detail = f"{detail}; server {over[0].pid} is over its own {format_size(over[0].limit_bytes)}"
        return Check("instances", "warning", detail, "Restart it with a higher --gpu-memory-utilization.")
    return Check("instances", "ok", detail)
