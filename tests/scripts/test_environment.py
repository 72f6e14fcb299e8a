"""scripts/run and scripts/test, in a clone under iCloud's folders, with stand-ins for a Mac's tools."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
REAL_TOOLS = "bash basename cat cksum cp dirname find ln mkdir mv rm sort tr"
# A real interpreter answers the scripts' questions, with another version and processor.
PYTHON = """
case "$1 $2" in
-c*) code=$2; shift 2; exec {real} -S -c "import platform, sys
sys.version_info, platform.machine = ({version}), lambda: '{machine}'
$code" "$@" ;;
"-m venv")
    rm -rf "$4"; mkdir -p "$4/bin" "$4/lib/python3/site-packages"; cp "$0" "$4/bin/python"
    : >"$4/lib/python3/site-packages/mlxserve.pth" ;;
"-m pip") ;;
*) echo "{name} at $0: $*" ;;
esac
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.clone = folder, folder / "Mobile Documents" / "com~apple~CloudDocs" / "clone"
        shutil.copytree(SCRIPTS, self.clone / "scripts", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
        for name in (
            "requirements.lock",
            "requirements-test.lock",
            "pyproject.toml",
            "setup.py",
            "cpu_kernels",
            "metal_kernels/gguf_blocks.h",
        ):
            (self.clone / name).parent.mkdir(exist_ok=True)
            (self.clone / name).touch()
        # So that a Python which a real Mac has there is not found.
        sourced = self.clone / "scripts" / "environment.sh"
        sourced.write_text(sourced.read_text().replace('"/Library/', f'"{folder}/Library/'))
        self.variables = {"PATH": str(folder / "bin"), "HOMEBREW_PREFIX": str(folder / "brew")}
        self.tool("uname", 'if [ "$1" = -s ]; then echo "${SYSTEM:-Darwin}"; else echo "${CPU:-arm64}"; fi')
        self.tool("sw_vers", 'echo "${MACOS:-15.5}"')
        self.tool("sysctl", 'echo "${ROSETTA:-0}"')
        self.tool("arch", '[ "$1" = -arm64 ] && shift && ROSETTA=0 CPU=arm64 exec "$@"')
        self.tool("chflags", 'printf "%s\\n" "$@" >>"$0.calls"')
        for name in REAL_TOOLS.split():
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def tool(self, name, body):
        path = self.folder / (name if "/" in name else f"bin/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def python(self, name, version, machine="arm64"):
        fields = {"version": version.replace(".", ","), "machine": machine, "name": version}
        return self.tool(name, PYTHON.format(real=shlex.quote(sys.executable), **fields))

    def run(self, script, *words, **variables):
        command = [self.clone / "scripts" / script, *words]
        return subprocess.run(
            command, env=self.variables | variables, capture_output=True, text=True, timeout=60
        )

    def chosen_version(self, **variables):
        result = self.run("run", **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()[0]

    def refusal(self, script="run", **variables):
        result = self.run(script, **variables)
        assert result.returncode == 1
        return result.stderr.splitlines()[-1]


@pytest.fixture
def mac(tmp_path):
    return Machine(tmp_path)


def test_on_a_mac_no_folder_above_the_packages_starts_with_a_dot(mac):
    mac.python("python3", "3.12")
    venv = mac.clone / "venv.nosync"
    assert mac.run("run", "a model").stdout == f"3.12 at {venv}/bin/python: -P -m mlxserve run a model\n"
    assert (mac.clone / ".venv").resolve() == venv
    again = mac.run("test", "-x")
    assert again.stdout == f"3.12 at {venv}/bin/python: -m pytest -x\n"
    assert "Installing dependencies" not in again.stderr
    unhidden = ["nohidden", f"{venv}/lib/python3/site-packages/mlxserve.pth"]
    assert (mac.folder / "bin" / "chflags.calls").read_text().splitlines() == unhidden * 2


def test_an_environment_in_dot_venv_stays_there_on_linux_and_is_moved_on_a_mac(mac):
    mac.python("python3", "3.11")
    assert "/.venv/bin/python" in mac.run("run", SYSTEM="Linux").stdout
    assert not (mac.clone / "venv.nosync").exists()
    (mac.clone / ".venv" / "package").touch()
    assert "/venv.nosync/bin/python" in mac.run("run").stdout
    assert (mac.clone / "venv.nosync" / "package").exists()
    assert (mac.clone / ".venv").is_symlink()


@pytest.mark.parametrize(
    "place",
    ["python3.14", "brew/bin/python3.14", "Library/Frameworks/Python.framework/Versions/3.14/bin/python3.14"],
)
def test_a_python_with_our_wheels_comes_before_a_newer_one_and_one_for_intel(place, mac):
    mac.python("python3", "3.15")
    mac.python("python3.13", "3.13", "x86_64")
    mac.python(place, "3.14")
    assert mac.chosen_version() == "3.14"


def test_a_python_of_uv_is_found_and_uv_is_the_remedy_for_none(mac):
    mac.python("python3", "3.9")
    mac.tool("uv", '[ "$1" = pip ]')
    assert "uv python install 3.13" in mac.refusal()
    path = mac.python("Application Support/uv/python", "3.12")
    mac.tool("uv", f'case "$*" in *--quiet*) ;; "python find"*3.12) echo "{path}" ;; python*) exit 2 ;; esac')
    assert mac.chosen_version() == "3.12"


def test_a_newer_python_is_the_last_resort_and_is_replaced_when_there_is_a_better_one(mac):
    mac.python("python3", "3.15")
    assert mac.chosen_version() == "3.15"
    assert not mac.run("run").stderr
    assert "torch has no wheels for a newer one. Run 'brew install python@3.13'" in mac.refusal("test")
    mac.python("python3.13", "3.13")
    assert mac.chosen_version() == "3.13"


def test_an_environment_made_for_intel_is_replaced(mac):
    mac.python("python3", "3.12", "x86_64")
    assert mac.chosen_version(SYSTEM="Linux") == "3.12"
    mac.python("python3.11", "3.11")
    assert mac.chosen_version() == "3.11"


def test_the_python_that_the_user_names_is_taken_or_refused(mac):
    mac.python("python3", "3.12")
    assert "is Python 3.10, which is too old" in mac.refusal(PYTHON=mac.python("my own/old", "3.10"))
    assert mac.chosen_version(PYTHON=mac.python("my own/new", "3.15")) == "3.15"


def test_a_shell_under_rosetta_starts_again_natively(mac):
    mac.python("python3", "3.12")
    assert mac.run("run", "a model", ROSETTA="1", CPU="x86_64").stdout.endswith("mlxserve run a model\n")


@pytest.mark.parametrize(
    ("python", "variables", "cause", "remedy"),
    [
        (["3.9"], {}, "python3 is Python 3.9", "brew install python@3.13"),
        (["3.13", "x86_64"], {}, "under Rosetta", "/opt/homebrew"),
        (["3.13"], {"MACOS": "13.6.1"}, "macOS 14 or newer, and this is 13.6.1", "Software Update"),
        (["3.13"], {"CPU": "x86_64"}, "needs Apple silicon", "arch -arm64"),
    ],
)
def test_a_mac_that_will_not_do_is_told_the_remedy(python, variables, cause, remedy, mac):
    mac.python("python3", *python)
    message = mac.refusal(**variables)
    assert cause in message
    assert remedy in message
    assert not os.path.exists(mac.clone / "venv.nosync")


def test_the_report_script_calls_doctor(mac):
    mac.python("python3", "3.12")
    call = "mlxserve doctor --report mlxserve-report.html"
    assert mac.run("report").stdout.endswith(f"{call}\n")
    assert mac.run("report", "qwen3:8b").stdout.endswith(f"{call} --model qwen3:8b\n")
    assert mac.run("report", "a/b", "--overwrite").stdout.endswith(f"{call} --model a/b --overwrite\n")
    assert "compare_servers.py" in mac.run("report", "qwen3:8b", "--gguf", "a.gguf").stderr
