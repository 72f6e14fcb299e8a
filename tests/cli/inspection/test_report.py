"""`doctor --report`"""

import contextlib
import getpass
import json
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.cli.bench import random_model
from mlxserve.cli.inspection import doctor, report, report_machine
from mlxserve.cli.inspection.report_file import Redactor, write_report
from mlxserve.core.errors import UserError
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.status import Check, DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.ops.metal.choice import Timing
from mlxserve.ops.metal.registry import KERNELS
from mlxserve.runtime import checkup
from mlxserve.runtime.autotune.tuning import Tuning
from tests.cli.bench.conftest import mock  # noqa: F401
from tests.product.fake_mac import FakeMac
from tests.product.support import run_command

SMALL = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 320}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


@pytest.fixture
def quick(command, tmp_path, monkeypatch):
    """Makes a report in this process, of a 16 GB Mac with no models and one check."""

    async def describe_device():
        return DeviceInfo("Mac", True, 11 * GIB)

    monkeypatch.setattr(report, "describe_device", describe_device)
    monkeypatch.setattr(report, "list_models", list)
    monkeypatch.setattr(report, "exit_on_signals", lambda: None)
    monkeypatch.setattr(report, "RANDOM_CONFIG", report.RANDOM_CONFIG | SMALL)
    monkeypatch.setattr(doctor, "run_checks", lambda time_kernels: [Check("device", "ok", "a Mac")])

    def make(*words):
        result = command("doctor", "--report", tmp_path / "report.json", *words)
        return result.exit_code, json.loads((tmp_path / "report.json").read_text())

    return make


@pytest.fixture
def served(mock, monkeypatch):  # noqa: F811
    """The checkpoints that a server would be started for. The mock answers in its place."""
    checkpoints = []

    def pretend(launch, log_path):
        checkpoints.append(open_checkpoint(Path(launch.command[len(report.SERVE)])))
        return contextlib.nullcontext(mock.url)

    monkeypatch.setattr(report, "started", pretend)
    return checkpoints


def test_the_default_model_is_measured_only_if_it_is_here(quick, served, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "find_model", pytest.fail)
    status, written = quick()
    assert (status, written["failures"], written["servers"][0]["name"]) == (0, {}, "random weights")
    assert not served[0].path.exists()

    class Listed:
        name, path, runnable = report.default_model(True, 11 * GIB), tmp_path / "default", True

    random_model.build(Listed.path, report.RANDOM_CONFIG)
    monkeypatch.setattr(report, "list_models", lambda: [Listed])
    with pytest.raises(UserError, match="left alone"):
        quick()
    assert json.loads((tmp_path / "report.json").read_text()) == written
    assert quick("--overwrite")[1]["servers"][0]["name"] == Listed.name
    assert served[1].path == Listed.path


def test_parts_that_fail_are_named_and_the_rest_is_written(quick, tmp_path, monkeypatch):
    def find_model(model):
        raise UserError("acme/takeover-7b is gated.")

    monkeypatch.setattr(report, "describe_machine", lambda: open(tmp_path / "my plans" / "x"))  # noqa: SIM115
    monkeypatch.setattr(report, "find_model", find_model)
    status, written = quick("--model", "acme/takeover-7b:Q8_0")
    assert (status, list(written["failures"]), written["doctor"]["ok"]) == (1, ["machine", "benchmark"], True)
    assert "No such file" in written["failures"]["machine"]
    assert written["failures"]["benchmark"] == "the benchmark's model is gated."


def test_a_server_that_hangs_is_given_up_and_the_file_is_there_meanwhile(quick, tmp_path, monkeypatch):
    meanwhile = []

    def hang(launch, log_path):
        meanwhile.append(json.loads((tmp_path / "report.json").read_text()))
        signal.raise_signal(signal.SIGALRM)
        time.sleep(600)

    monkeypatch.setattr(report, "started", hang)
    status, written = quick()
    assert status == 1
    assert "stopped after 300 s" in written["failures"]["benchmark"]
    assert meanwhile[0]["doctor"]["checks"]
    assert "did not finish" in meanwhile[0]["failures"]["benchmark"]


def test_the_time_limit_ends_a_wait():
    with pytest.raises(UserError, match="stopped after"), report._time_limit(0.01):
        time.sleep(600)


def test_mistakes_are_refused_before_any_work(command, tmp_path):
    with pytest.raises(UserError, match="Cannot write"):
        command("doctor", "--report", tmp_path / "missing" / "report.txt")
    with pytest.raises(UserError, match="Add --report"):
        command("doctor", "--model", "qwen3:8b")


@pytest.mark.parametrize("suffix", [".txt", ".html", ".json"])
def test_timings_are_kept_but_not_the_names_of_private_models(suffix, tmp_path):
    names = ["qwen3:8b", "models/my takeover", "takeover", "/Volumes/a b/<takeover>.gguf"]
    tunings = [Tuning({}, {}, name, (Timing("attention", 4, 2048, 3e-5, 2e-5),), None) for name in names]
    checks = [checkup.choice_check(tunings, tmp_path), Check("kernels", "failed", "<script>")]
    write_report({"doctor": doctor.checks_document(checks)}, path := tmp_path / f"report{suffix}")
    text = path.read_text()
    assert "qwen3:8b" in text
    assert "takeover" not in text
    assert text.count('"kernel_seconds": 3e-05') == len(names)
    assert ("<script>" in text) == (suffix != ".html")


@pytest.mark.parametrize(
    ("said", "left"),
    [
        ("max at studio.local and studio", "NAME at NAME and NAME"),
        ("Cannot read /Users/Max Power/a/b.gguf: gone.", "Cannot read PATH: gone."),
        ("'/Volumes/My Disk/b c' and ~/x, ./y.", "'PATH' and PATH, PATH."),
        ("Delete /Volumes/Fast disk/state/timings, then", "Delete PATH, then"),
        ('File "/Users/Max Power/code/engine.py", line 3', 'File "engine.py", line 3'),
        ("Cannot read /Volumes/Acme Secret Project/models/x/config.json: gone.", "Cannot read PATH: gone."),
        ("/mnt/Bob's new model/a is empty. Try 5 tok/s.", "PATH is empty. Try 5 tok/s."),
        ("at file:///Users/bob/x and no more", "at PATH and no more"),
        ("401 for hf_abc123 at http://me:pw@proxy:3128", "401 for HIDDEN at HIDDEN"),
        ("5 tok/s, M4 Max --max-seqs, Qwen/Qwen3-4B, http://127.0.0.1:80/v1", None),
    ],
)
def test_names_keys_and_paths_are_removed(said, left, monkeypatch):
    variables = {"HOME": "/Users/Max Power", "MLXSERVE_HOME": "/Volumes/Fast disk/state"}
    for name, value in (
        variables | {"HF_TOKEN": "hf_abc123", "https_proxy": "http://me:pw@proxy:3128"}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(getpass, "getuser", lambda: "max")
    monkeypatch.setattr(socket, "gethostname", lambda: "studio.local")
    assert Redactor()({"a": [said]}) == {"a": [left or said]}


def test_a_path_that_ends_in_several_words_is_removed(tmp_path):
    (folder := tmp_path / "Acme Secret Project").mkdir()
    assert Redactor()(f"{folder} holds no model.") == "PATH holds no model."


def test_the_names_of_other_servers_and_their_models_are_hidden(quick, monkeypatch):
    entries = [Entry(name="acme-legal", is_engine=True), Entry(name="http://10.1.2.3:81")]
    said = "acme-legal (pid 1) holds 1 GiB, http://10.1.2.3:81 holds 1 MiB, latecomer too, qwen3:8b too."

    def refuse(launch, log_path):
        entries[:] = [Entry(name=name, is_engine=True) for name in ("latecomer", "qwen3:8b")]
        log_path.write_text(said)
        raise UserError(said)

    monkeypatch.setattr(report, "read_ledger", lambda: LedgerState(tuple(entries)))
    monkeypatch.setattr(report, "started", refuse)
    written = quick()[1]
    left = "another model (pid 1) holds 1 GiB, another server holds 1 MiB, another model too, qwen3:8b too."
    assert (written["failures"]["benchmark"], written["server_log"]) == (left, [left])


def test_what_the_tools_of_macos_print_is_read(monkeypatch):
    outputs = {
        "vm_stat": "Mach Virtual Memory Statistics: (page size of 16384 bytes)\nPages free:   7.\n"
        "Pages wired down:                        131072.\nPages purgeable:   9.",
        "system_profiler": "      Bus: Built-In\n      Total Number of Cores: 40\n",
        "pmset": "Now drawing from 'AC Power'\n",
    }
    monkeypatch.setattr(report_machine, "output_of", lambda command: outputs.get(command[0], ""))
    monkeypatch.setattr("platform.mac_ver", lambda: ("26.1", ("", "", ""), "arm64"))
    machine = report_machine.describe_machine()
    assert (machine["macos"], machine["gpu_cores"], machine["on_battery"]) == ("26.1", 40, False)
    assert report_machine.wired_bytes() == 2 * GIB


@pytest.mark.slow
@pytest.mark.metal
def test_a_whole_report_of_a_mac(tmp_path):
    random_model.build(tmp_path / "my takeover", report.RANDOM_CONFIG | SMALL)
    variables = dict(FakeMac(tmp_path).environment) if sys.platform == "linux" else {}
    variables |= {"MLXSERVE_API_KEY": "k3y-of-mine", "MLXSERVE_DRAFT_MODEL": "./missing"}
    words = ("doctor", "--json", "--report", "report.txt", "--model", "my takeover")
    result = run_command(tmp_path, *words, environment=variables)
    text = (tmp_path / "report.txt").read_text()
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (0, True), text
    written = json.loads(text.partition("## All of it as JSON")[2])
    checks = {check["name"]: check for check in written["doctor"]["checks"]}
    timed = {each["kernel"] for each in checks["kernel timings"]["measurements"][0]["timings"]}
    assert timed == KERNELS.keys() - BLOCK_TYPES | {"Q4_K"}
    assert "MLX_MAX_MB_PER_BUFFER" in checks["step time"]["detail"]
    assert all(len(row["rounds"]) == 2 for row in written["servers"][0]["results"])
    assert " ms plainly" in "".join(written["server_log"])
    assert "self-check passed" in "".join(written["server_log"])
    for private in ("takeover", "k3y-of-mine", tmp_path.name, f"{Path.home()}/", sys.prefix):
        assert private not in text
