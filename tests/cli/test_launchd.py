"""`service`, against a stand-in for launchctl that keeps its rules: a loaded agent cannot be loaded again."""

import os
import plistlib
import stat
import subprocess
from pathlib import Path

import pytest

from tests.product.support import refusal, run_command
from tests.waiting import wait_for

LAUNCHCTL = """#!/bin/sh
case "$1" in
bootstrap) [ ! -e "$HOME/loaded" ] && [ -f "$3" ] && touch "$HOME/loaded" || exit 5 ;;
bootout) rm "$HOME/loaded" ;;
print) [ -e "$HOME/loaded" ] && printf '\\tstate = running\\n\\tpid = 4242\\n' ;;
esac
"""


@pytest.fixture
def mac(tmp_path):
    (tmp_path / "launchctl").write_text(LAUNCHCTL)
    (tmp_path / "launchctl").chmod(0o755)
    return {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}


def test_the_agent_serves_and_can_be_replaced_and_removed(tmp_path, tiny_qwen3, mac):
    def service(*words):
        return run_command(tmp_path, "service", *words, environment=mac)

    model = "a <model> & more"
    (tmp_path / model).symlink_to(tiny_qwen3)
    (tmp_path / "loaded").touch()
    result = service("install", model, "--port", 0, "--api-key", "k3y", "--max-model-len", 64)
    assert result.returncode == 0, result.stderr
    assert "process 4242" in service("status").stdout

    path = tmp_path / "Library/LaunchAgents/mlxserve.server.plist"
    agent = plistlib.loads(path.read_bytes())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "k3y" not in " ".join(agent["ProgramArguments"])
    assert agent["EnvironmentVariables"]["MLXSERVE_API_KEY"] == "k3y"

    # As launchd starts it: with no shell, and none of the user's variables.
    summary = Path(agent["StandardOutPath"])
    with summary.open("w") as output:
        process = subprocess.Popen(
            agent["ProgramArguments"],
            cwd=agent["WorkingDirectory"],
            env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"} | agent["EnvironmentVariables"],
            stdout=output,
            stderr=output,
        )
        try:
            wait_for(lambda: process.poll() is not None or "Endpoint" in summary.read_text(), "the start")
        finally:
            process.terminate()
        assert process.wait(30) == 0
    assert model in summary.read_text()
    assert "64 tokens for 1 client" in summary.read_text()
    assert "Stopping" in summary.with_name("server.log").read_text()

    assert service("uninstall").returncode == 0
    assert not path.exists()
    assert not (tmp_path / "loaded").exists()
    assert service("status").returncode == 1


def test_a_mistake_installs_nothing(tmp_path, mac):
    assert "missing.gguf" in refusal(tmp_path, "service", "install", "./missing.gguf", environment=mac)
    assert not (tmp_path / "Library").exists()


def test_without_launchd_it_writes_nothing_and_says_that_the_key_is_needed(tmp_path, tiny_qwen3):
    words = ("service", "install", tiny_qwen3, "--api-key", "k3y")
    said = run_command(tmp_path, *words, environment={"HOME": str(tmp_path), "PATH": str(tmp_path)}).stdout
    assert "MLXSERVE_API_KEY" in said
    assert "k3y" not in said
    assert not (tmp_path / "Library").exists()
