"""Describes the hardware and the versions for a report. A fact that cannot be had is left out."""

import contextlib
import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from mlxserve import system
from mlxserve.cli.bench.results import Json
from mlxserve.core.version import __version__

_PACKAGES = ("mlx", "mlx-metal", "mlx-cpu", "mlx-lm", "numpy", "psutil", "tokenizers", "transformers")
_PROGRAM_SECONDS = 20


def output_of(
    command: Sequence[str], environment: Mapping[str, str] | None = None, seconds: float = _PROGRAM_SECONDS
) -> str:
    """Returns what a program prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(
            command,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=seconds,
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def describe_machine() -> Json:
    machine: Json = {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "memory_bytes": system.total_memory_bytes(),
    }
    if system.macos_version() is None:
        with contextlib.suppress(OSError):
            name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            machine["processor"] = name[1] if name else platform.machine()
    else:
        machine |= _describe_mac()
    # MLX's switches are numbers. Its other variables name files and hosts.
    return machine | {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("MLX_") and value.isdigit()
    }


def _describe_mac() -> Json:
    cores = re.search(r"Total Number of Cores: (\d+)", output_of(["system_profiler", "SPDisplaysDataType"]))
    source = re.search(r"drawing from '(.*)'", output_of(["pmset", "-g", "ps"]))
    facts = {
        "macos": platform.mac_ver()[0],
        "processor": output_of(["sysctl", "-n", "machdep.cpu.brand_string"]),
        "model": output_of(["sysctl", "-n", "hw.model"]),
        "gpu_cores": cores and int(cores[1]),
        "on_battery": source and source[1] == "Battery Power",
        "iogpu.wired_limit_mb": system.sysctl("iogpu.wired_limit_mb"),
    }
    return {name: value for name, value in facts.items() if value not in (None, "")}


def versions() -> Json:
    found = {"mlxserve": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    # An installed copy may lie inside another project's repository, whose commit is not ours.
    root = Path(__file__).parents[3]
    if (root / ".git").exists() and (
        commit := output_of(["git", "-C", str(root), "rev-parse", "--short", "HEAD"])
    ):
        found["commit"] = commit
    return found


def wired_bytes() -> int | None:
    """Returns the memory that the whole of a Mac has wired, which shows whether MLX's wiring took effect."""
    figures = re.search(r"page size of (\d+) bytes.*wired down:\s*(\d+)", output_of(["vm_stat"]), re.DOTALL)
    return int(figures[1]) * int(figures[2]) if figures else None
