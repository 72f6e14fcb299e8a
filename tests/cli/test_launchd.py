"""`service`, against a stand-in for launchctl. It comes first on PATH, so a Mac's own is never run."""

import json
import os
import platform
import plistlib
import re
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from mlxserve import system
from mlxserve.cli import launchd, main, service, service_start
from mlxserve.core.errors import GaveUpError, UserError
from mlxserve.core.units import GIB
from mlxserve.launcher import logs
from tests.product.support import run_command

# It answers /health with the status that it is given, and announces itself as the server does.
STAND_IN = """
import http.server, sys
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(sys.argv[1]))
        self.end_headers()
server = http.server.socketserver.TCPServer(("127.0.0.1", 0), Health)
print(f"Endpoint  http://127.0.0.1:{server.server_address[1]}/v1", flush=True)
server.serve_forever()
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    fake = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fake_launchctl.py"))])
    (tmp_path / "launchctl").write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
    (tmp_path / "launchctl").chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(logs, "log_to_terminal", lambda: None)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for job in tmp_path.glob("jobs/*"):
        subprocess.run([tmp_path / "launchctl", "bootout", f"{job.name}/0/{launchd.LABEL}"], check=True)


@pytest.fixture
def install(monkeypatch):
    """Installs an agent whose program is a few lines of Python, in place of the server."""
    real_agent = service._agent

    def install(code=STAND_IN, argument="200", **flags):
        program = [sys.executable, "-S", "-c", code, argument]
        monkeypatch.setattr(service, "_agent", lambda _, *others: real_agent(program, *others))
        service.install_service([], flags, None)

    return install


def test_over_ssh_the_agent_serves_with_the_folders_of_the_shell(home, tiny_qwen3):
    shell = {
        "XDG_CACHE_HOME": str(home / "cache"),
        **dict.fromkeys(("MLXSERVE_HOME", "OLLAMA_MODELS"), "relative"),
        "MLX_MAX_MB_PER_BUFFER": "64",
        "https_proxy": "http://me:pa55@127.0.0.1:1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    model = "a <model> & more"
    (home / model).symlink_to(tiny_qwen3)
    words = [model, "--port=0", "--api-key=k3y", "--max-model-len=64"]
    result = subprocess.run(
        [sys.executable, "-P", "-m", "mlxserve", "service", "install", *words],
        env=inherited | shell | {"UNRELATED_SECRET": "no"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    url = re.search(r"answers at (\S+),", result.stdout)[1]
    [card] = httpx.get(f"{url}/models", headers={"Authorization": "Bearer k3y"}, trust_env=False).json()[
        "data"
    ]
    assert (card["id"], card["max_model_len"]) == (model, 64)
    assert httpx.get(f"{url}/models", trust_env=False).status_code == 401
    assert list((home / "relative" / "ledger").glob("*.json"))

    agent = launchd.read_agent()
    variables = agent["EnvironmentVariables"]
    assert agent["LimitLoadToSessionType"] == "Background"
    assert variables["HF_HUB_CACHE"] == str(home / "cache/huggingface/hub")
    assert variables["MLXSERVE_HOME"] == str(home / "relative")
    assert all(variables[name] == shell[name] for name in list(shell)[2:])
    assert "UNRELATED_SECRET" not in variables
    assert stat.S_IMODE(launchd.agent_path().stat().st_mode) == 0o600
    assert not re.search("k3y|pa55", " ".join([*agent["ProgramArguments"], result.stdout, result.stderr]))

    assert service.print_service_status() == 0
    service.uninstall_service()
    assert "Stopping" in (home / "Library/Logs/mlxserve/server.log").read_text()
    assert not launchd.agent_path().exists()
    assert service.print_service_status() == 1


def test_an_agent_of_the_first_release_is_found_and_replaced_from_ssh(home, install, capsys):
    (home / "desktop").touch()
    launchd.agent_path().parent.mkdir(parents=True)
    old = {"Label": launchd.LABEL, "ProgramArguments": ["/bin/sleep", "200"], "EnvironmentVariables": {}}
    old |= {"WorkingDirectory": "/", "StandardOutPath": str(home / "old.log"), "ExitTimeOut": 30}
    launchd.agent_path().write_bytes(plistlib.dumps(old))
    subprocess.run(["launchctl", "bootstrap", f"gui/{os.getuid()}", launchd.agent_path()], check=True)
    assert service.print_service_status() == 0
    assert f"process {(home / 'jobs/gui/pid').read_text().strip()}" in capsys.readouterr().out

    (home / "desktop").write_text("refuses")
    install()
    assert os.listdir(home / "jobs") == ["user"]
    assert "background session" in capsys.readouterr().out


def test_a_failed_start_names_its_cause_and_puts_the_earlier_service_back(home, install):
    (home / "desktop").touch()
    install()
    earlier = launchd.read_agent()
    assert launchd.SESSION_KEY not in earlier
    with pytest.raises(UserError, match=r"did not start: Port 1 is in use\. Its output .* put back"):
        install("raise SystemExit('error: Port 1 is in use.')")
    assert launchd.read_agent() == earlier
    assert launchd.find_job().pid


@pytest.mark.parametrize(
    "code", ["raise PermissionError(1, 'Operation not permitted')", "raise SystemExit(78)"]
)
def test_a_protected_folder_is_named(code, home, install, monkeypatch):
    monkeypatch.setenv("MLXSERVE_HOME", "/Volumes/Fast disk/state")
    with pytest.raises(UserError, match=r"out of .*/Volumes/Fast disk/state.*Full Disk Access.*Nothing was"):
        install(code)
    assert not launchd.agent_path().exists()
    assert not os.listdir(home / "jobs")


def test_protected_folders_are_found_through_links(home):
    (home / "link").symlink_to(home / "Documents" / "model")
    paths = [home / "link", home / "Documents2", home / ".cache"]
    assert service_start.protected_paths(paths) == [home / "Documents" / "model"]


def test_a_server_that_is_not_healthy_is_no_success(install, monkeypatch):
    monkeypatch.setattr(service_start, "STALL_SECONDS", 1)
    with pytest.raises(UserError, match="does not answer yet"):
        install(argument="503")
    assert launchd.find_job().pid


@pytest.mark.parametrize("backend", ["ring", "jaccl"])
def test_the_agent_of_several_large_macs(backend, home, monkeypatch, capsys):
    agents, devices = [], {"a": [None, "rdma_en2"], "b": ["rdma_en2", None]}
    hosts = [{"ssh": name, "ips": ["127.0.0.1"], "rdma": rdma} for name, rdma in devices.items()]
    (home / "hosts.json").write_text(json.dumps({"backend": backend, "hosts": hosts}))
    monkeypatch.setattr(service, "_start", lambda agent, *_: agents.append(agent))
    monkeypatch.setattr(system, "total_memory_bytes", lambda: 512 * GIB)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.2", (), "arm64"))
    service.install_service([], {"hostfile": home / "hosts.json", "shutdown_timeout": 100}, None)
    assert agents[0]["KeepAlive"] == {"SuccessfulExit": False}
    assert agents[0]["ExitTimeOut"] == 60
    said = capsys.readouterr().out
    assert "Local Network" in said
    assert "may not get all of --shutdown-timeout" in said


@pytest.fixture
def write_agent(monkeypatch):
    """Installs an agent without starting it, and returns its variables."""
    monkeypatch.setattr(service, "_start", lambda agent, *_: launchd._write(agent))

    def write(config=None, **flags):
        service.install_service([], flags, config)
        return launchd.read_agent()["EnvironmentVariables"]

    return write


@pytest.mark.parametrize(
    ("error", "is_agent", "status"), [(GaveUpError, True, 0), (GaveUpError, False, 1), (UserError, True, 1)]
)
def test_only_a_server_that_gave_up_is_left_down(error, is_agent, status, write_agent, monkeypatch):
    def fail(*words, **options):
        raise error("No more.")

    for name, value in write_agent().items() if is_agent else ():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(main, "app", fail)
    monkeypatch.setattr(main.gc, "freeze", lambda: None)
    with pytest.raises(SystemExit) as end:
        main.main()
    assert end.value.code == status


@pytest.mark.parametrize("source", ["flag", "config", "MLXSERVE_API_KEY", "VLLM_API_KEY"])
def test_installing_again_without_the_key_keeps_it(source, home, write_agent, monkeypatch, capsys):
    (config := home / "server.toml").write_text('api-key = "k3y"')
    with monkeypatch.context() as first_shell:
        first_shell.setenv(source, "k3y")
        given = {"flag": {"api_key": ["k3y"]}, "config": {"config": config}}.get(source, {})
        write_agent(host="0.0.0.0", **given)
    for _ in range(2):
        assert write_agent(host="0.0.0.0")["MLXSERVE_API_KEY"] == "k3y"
    said = capsys.readouterr().out
    assert ("keeps its API key" in said, "k3y" in said) == (True, False)
    assert write_agent(api_key=["a", "b"])["MLXSERVE_API_KEY"] == '["a", "b"]'
    service.uninstall_service()
    assert "MLXSERVE_API_KEY" not in write_agent()


def test_a_table_of_keys_stays_in_its_file_and_is_kept_with_its_names(home, write_agent, capsys):
    (config := home / "server.toml").write_text('[keys]\nann = "k3y"')
    config.chmod(0o644)
    assert write_agent(config, api_key=["other"])["MLXSERVE_API_KEY"] == "other"
    assert "k3y" not in str(launchd.read_agent())
    assert json.loads(write_agent()["MLXSERVE_API_KEY"]) == {"key-1": "other", "ann": "k3y"}
    said = capsys.readouterr().out
    assert ("chmod 600" in said, "k3y" in said) == (True, False)


def test_vllms_variable_replaces_no_installed_key(home, write_agent, monkeypatch):
    (config := home / "server.toml").write_text('api-key = "real"')
    monkeypatch.setenv("VLLM_API_KEY", "other")
    write_agent(config)
    assert [write_agent()["MLXSERVE_API_KEY"] for _ in range(2)] == ["real", "real"]


def test_installing_is_refused_where_a_key_may_get_lost(home, write_agent, monkeypatch):
    (config := home / "server.toml").write_text('api-key = "k3y"')
    write_agent(config)
    earlier = launchd.read_agent()
    config.unlink()
    with pytest.raises(UserError, match="may have an API key"):
        write_agent(host="0.0.0.0")
    monkeypatch.setenv("MLXSERVE_API_KEY", "")
    with pytest.raises(UserError, match="set but empty"):
        write_agent()
    assert launchd.read_agent() == earlier


def test_a_mistake_installs_nothing(home):
    with pytest.raises(UserError, match=r"missing\.gguf"):
        service.install_service(["./missing.gguf"], {}, None)
    assert not (home / "Library").exists()


def test_without_launchd_it_writes_nothing_and_says_that_the_key_is_needed(home, tiny_qwen3):
    words = ("service", "install", tiny_qwen3, "--api-key", "k3y")
    said = run_command(home, *words, environment={"PATH": str(home / "empty")}).stdout
    assert "MLXSERVE_API_KEY" in said
    assert "k3y" not in said
    assert not (home / "Library").exists()
