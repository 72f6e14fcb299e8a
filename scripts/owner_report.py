"""One HTML file about a comparison and its machine, with nothing in it that says whose machine that is."""

import contextlib
import getpass
import html
import importlib.metadata
import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from mlxserve.cli.bench.plot import save_plot
from mlxserve.cli.bench.results import Json
from mlxserve.cli.bench.servers import Launch
from mlxserve.cli.bench.tables import as_text

PACKAGES = ("mlxserve", "mlx", "mlx-metal", "mlx-cpu", "mlx-lm")
PROGRAM_SECONDS = 200
FOLDERS = re.compile(r"""(?<![\w:/.~])(?:~|\.{1,2})?/(?:[^\s"'/]+/)+""")


def output_of(command: Sequence[str], environment: Mapping[str, str] | None = None) -> tuple[str, str]:
    """Standard output and error. A report is worth having without any one of these."""
    try:
        result = subprocess.run(
            command,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROGRAM_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", type(error).__name__
    return result.stdout.strip(), result.stderr.strip()


def describe_machine() -> Json:
    machine: Json = {
        "system": platform.platform(),
        "cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    if sys.platform == "darwin":
        machine["processor"] = output_of(["sysctl", "-n", "machdep.cpu.brand_string"])[0]
        machine["model"] = output_of(["sysctl", "-n", "hw.model"])[0]
        cores = re.search(
            r"Total Number of Cores: (\d+)", output_of(["system_profiler", "SPDisplaysDataType"])[0]
        )
        machine["gpu_cores"] = cores and int(cores[1])
        battery = psutil.sensors_battery()
        machine["on_battery"] = battery is not None and not battery.power_plugged
    else:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        machine["processor"] = name[1] if name else platform.machine()
    return machine


def versions(llama: Launch | None) -> Json:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if commit := output_of(["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"])[0]:
        found["commit"] = commit
    if llama:
        said = "\n".join(output_of([llama.command[0], "--version"], llama.environment))
        found["llama-server"] = "; ".join(re.findall(r"^(?:version:|built with) .*", said, re.MULTILINE))
    return found


def doctor() -> Json:
    output, errors = output_of([sys.executable, "-P", "-m", "mlxserve", "doctor", "--json"])
    try:
        return json.loads(output)
    except ValueError:
        return {"ok": False, "error": errors.rpartition("\n")[2]}


def shown(words: Sequence[str]) -> str:
    """A command line with each path cut to its last part. Here, unlike in prose, spaces do not end a path."""
    parts, is_secret = [], False
    for word in words:
        name, value = re.fullmatch(r"([\w:-]+=)?(.*)", word, re.DOTALL).groups("")
        if is_secret or "api-key" in name.lower().replace("_", "-"):
            value = "HIDDEN"
        elif value.startswith(("/", "~", ".")) or ("/" in value and os.path.exists(value)):
            value = Path(value).name
        parts.append(name + value)
        is_secret = word == "--api-key"
    return " ".join(parts)


def anonymous(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(anonymous, value))
    if not isinstance(value, str):
        return value
    home = str(Path.home())
    text = FOLDERS.sub("", value.replace(home, "~") if home != "/" else value)
    # Only as a whole word in the same case: a user named max leaves "M4 Max" and --max-seqs be.
    for name in filter(None, (socket.gethostname(), getpass.getuser())):
        text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", "NAME", text)
    return text


def write_report(report: Json, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_plot(report, picture := Path(folder, "plot.svg"))
        svg = picture.read_text(encoding="utf-8")
    commands = [f"{name}: {line}" for name, lines in report["commands"].items() for line in lines]
    sections = {
        "Results": "\n\n".join([as_text(report), *report["notes"]]),
        "Machine and versions": json.dumps(report["machine"] | report["versions"], indent=2),
        "Commands": "\n".join(commands),
        "Doctor": json.dumps(report["doctor"], indent=2),
        "All of it as JSON": json.dumps(report, indent=1),
    }
    body = "".join(
        f"<h2>{title}</h2>\n<pre>{html.escape(text, quote=False)}</pre>\n" for title, text in sections.items()
    )
    head = '<!doctype html>\n<meta charset="utf-8">\n<title>mlxserve report</title>\n'
    style = "<style>body{font-family:sans-serif;margin:2em}svg{max-width:100%;height:auto}</style>\n"
    path.write_text(
        f"{head}{style}<h1>mlxserve report</h1>\n{svg[svg.index('<svg') :]}{body}", encoding="utf-8"
    )
