"""Runs `doctor --report`, which writes what this machine did with our kernels into one file to send to us."""

import asyncio
import contextlib
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from mlxserve.catalog.aliases import default_model
from mlxserve.catalog.hub_name import parse_hub_name
from mlxserve.catalog.listing import list_models
from mlxserve.cli.bench import random_model
from mlxserve.cli.bench.client import TimedClient
from mlxserve.cli.bench.command import find_model
from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.bench.plot import check_writable
from mlxserve.cli.bench.results import Json, document, has_failures
from mlxserve.cli.bench.servers import SERVE, Launch, exit_on_signals, started
from mlxserve.cli.bench.sweep import run_plan
from mlxserve.cli.bench.target import probe
from mlxserve.cli.inspection import doctor
from mlxserve.cli.inspection.report_file import RANDOM_MODEL_NAME, Redactor, is_public, write_report
from mlxserve.cli.inspection.report_machine import describe_machine, versions, wired_bytes
from mlxserve.cli.servers import read_ledger
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import memory_limit_bytes
from mlxserve.core.terminal import printable_line
from mlxserve.launcher import logs
from mlxserve.launcher.settings.keys import as_variables
from mlxserve.launcher.settings.server_config import read_server_config
from mlxserve.launcher.settings.values import SETTING_NAMES
from mlxserve.power import StayAwake
from mlxserve.supervisor.process import describe_device

BENCHMARK_SECONDS = 300.0
PLAN = BenchPlan(prefill_tokens="512", decode_tokens=32, depths="1024", clients="8", rounds=2, timeout=120)
# Qwen3-0.6B's layers, with a vocabulary of little more than the bytes: 240 MiB.
RANDOM_CONFIG: Json = random_model.BASE_CONFIG | {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 4096,
}
# Answers to random words loop, which speculation would draft, and they have no place in the disk cache.
_SERVER_FLAGS = ("--speculative=off", "--swap-space=0", "--queue-timeout=60")
# Any other variable could change what is measured, or have the server download a draft model.
_OBEYED_SETTINGS = ("memory_limit", "gpu_memory_utilization")
_OWN_MODEL_NAME = "the benchmark's model"
_LOG_LINES = 60


def make_report(path: Path, model: str | None, as_json: bool, overwrite: bool = False) -> int:
    """Returns the exit status. The file is written again after each part, in case the Mac itself fails."""
    check_writable(path, overwrite)
    logs.log_to_terminal()
    exit_on_signals()
    report: Json = {}
    parts: dict[str, Callable[[], None]] = {
        "versions": lambda: report.update(versions=versions()),
        "machine": lambda: report.update(machine=describe_machine()),
        "checks": lambda: _add_checks(report, as_json),
        "benchmark": lambda: _add_benchmark(report, model),
    }
    failures = report["failures"] = dict.fromkeys(parts, "It did not start.")
    with contextlib.suppress(KeyboardInterrupt), StayAwake():
        for name, add in parts.items():
            failures[name] = "It was interrupted, or did not finish."
            write_report(report, path)
            try:
                add()
                del failures[name]
            except Exception as error:  # the report is wanted most when something is wrong
                failures[name] = _reason(error)
    write_report(report, path)
    if failures:
        print(f"Not complete: {', '.join(failures)}. The report says why.", file=sys.stderr)
    print(
        printable_line(
            f"Wrote {path}. It holds no prompts, keys, names or paths; read it before you send it."
        ),
        file=sys.stderr if as_json else sys.stdout,
    )
    return int(bool(failures) or not report["doctor"]["ok"])


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def _add_checks(report: Json, as_json: bool) -> None:
    print("Checking this machine. With the benchmark, this takes a few minutes.", file=sys.stderr)
    checks = doctor.run_checks(time_kernels=True)
    report["doctor"] = doctor.checks_document(checks)
    doctor.print_checks(checks, as_json)


def _add_benchmark(report: Json, model: str | None) -> None:
    """Only a model that the user names is downloaded. Unless it is public, the report hides its name."""
    private = _neighbours()
    chosen = None
    try:
        if model is not None:
            name = model if is_public(model) else _OWN_MODEL_NAME
            private[model] = name
            if name != model and (on_hub := parse_hub_name(model)):
                private[on_hub.repo_id] = name
            path = find_model(model).absolute()
            private |= dict.fromkeys((str(path), str(path.resolve())), "PATH")
            chosen = name, path
        with tempfile.TemporaryDirectory(prefix="mlxserve-report-") as folder, _time_limit(BENCHMARK_SECONDS):
            log_path = Path(folder, "server.log")
            try:
                _measure(report, *(chosen or _model_without_download(Path(folder))), log_path)
            finally:
                private = _neighbours() | private
                if "servers" in report:  # a failed case quotes the server
                    report["servers"] = Redactor(private)(report["servers"])
                with contextlib.suppress(FileNotFoundError):
                    lines = Redactor(private)(log_path.read_text(errors="replace").splitlines())
                    report["server_log"] = lines[:_LOG_LINES] + lines[_LOG_LINES:][-_LOG_LINES:]
    except Exception as error:
        print(printable_line(f"The benchmark failed. {_reason(error)}"), file=sys.stderr)
        raise UserError(Redactor(private)(_reason(error))) from None


def _neighbours() -> dict[str, str]:
    """Returns a replacement for each running model's and server's name, which messages on memory list."""
    return {
        entry.name: "another model" if entry.is_engine else "another server"
        for entry in read_ledger().entries
        if not is_public(entry.name)
    }


def _model_without_download(folder: Path) -> tuple[str, Path]:
    """Returns the name and path of this machine's default model if it is here, or else of random weights."""
    device = asyncio.run(describe_device())
    with contextlib.suppress(UserError):  # none fits
        limit_bytes = memory_limit_bytes(device.limit_bytes, read_server_config([], {}, None).flags.memory())
        name = default_model(device.is_gpu, limit_bytes)
        for listed in list_models():
            if listed.runnable and listed.name.casefold() == name.casefold():
                return name, Path(listed.path)
    random_model.build(folder / "model", RANDOM_CONFIG)
    return RANDOM_MODEL_NAME, folder / "model"


def _measure(report: Json, model: str, path: Path, log_path: Path) -> None:
    print(printable_line(f"Measuring {model}"), file=sys.stderr)
    unset = {f"MLXSERVE_{name.upper()}": "" for name in SETTING_NAMES if name not in _OBEYED_SETTINGS}
    key = secrets.token_hex()
    command = [*SERVE, str(path), f"--served-model-name={model}", *_SERVER_FLAGS]
    launch = Launch(command, unset | as_variables([key]))
    wired = report["wired_bytes"] = {}

    def note_wired(when: str) -> None:
        if size := wired_bytes():
            wired[when] = size

    note_wired("before the start")
    with started(launch, log_path) as url:
        target = probe(TimedClient(url, key, PLAN.timeout), model)
        note_wired("with the model loaded")
        report |= document(PLAN, run_plan(PLAN, {model: lambda measure: target}), [model])
        note_wired("after the benchmark")
    note_wired("after the exit")
    if has_failures(report):
        raise UserError("Not every case was measured.")


class _OutOfTime(KeyboardInterrupt):
    """Like Ctrl-C, it makes a sweep keep what it has measured."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    has_expired = False

    def expire(number: int, frame: object) -> None:
        nonlocal has_expired
        has_expired = True
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except (_OutOfTime, UserError):
        if has_expired:
            raise UserError(
                f"It was stopped after {seconds:g} s. Name a smaller model with --model."
            ) from None
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
