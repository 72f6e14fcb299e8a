"""`service`: a launchd agent that runs the server from login, and again if it ends."""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxserve.catalog.locate import locate
from mlxserve.checkpoint.foreign.checkpoint import open_model
from mlxserve.cli import logs
from mlxserve.cli.chat.endpoint import API_KEY_VARIABLE
from mlxserve.cli.flags import as_words
from mlxserve.cli.lineup import read_lineup
from mlxserve.cli.progress import ProgressDisplay
from mlxserve.cli.setting_values import Settings
from mlxserve.cli.terminal import inert
from mlxserve.core.errors import UserError

LABEL = "mlxserve.server"
_RETRY_SECONDS = 30
# Beyond the drain: for the engines to write out their caches and end.
_EXIT_SECONDS = 20
_LAUNCHCTL_SECONDS = 120
_NO_LAUNCHD = "This system has no launchd"


def install_agent(models: Sequence[str], given: Settings, config: Path | None) -> None:
    """Finds every model first, so that a mistake shows here and not in a log."""
    logs.log_to_terminal()
    lineup = read_lineup(models, given, config)
    with ProgressDisplay() as progress:
        for choice in lineup.models:
            open_model(locate(choice.model, progress))
    # An agent gets none of the shell's variables, and a command line is visible to every user.
    variables = {name: value for name, value in os.environ.items() if name.startswith(("MLXSERVE_", "HF_"))}
    flags: Settings = given | {"config": config}
    if key := flags.pop("api_key", None):
        variables[API_KEY_VARIABLE] = key
    program = [sys.executable, "-P", "-m", "mlxserve", "serve" if lineup.models else "run"]
    if not shutil.which("launchctl"):
        print(
            inert(f"{_NO_LAUNCHD}, so nothing was installed. Have its service manager run, in {os.getcwd()}:")
        )
        print(inert(f"  {shlex.join([*program, *as_words(flags), '--', *models])}"))
        if variables:
            print(inert(f"It must also set {', '.join(sorted(variables))}, which the command does not hold."))
        return
    folder = Path.home() / "Library" / "Logs" / "mlxserve"
    log_path = flags["log_file"] = lineup.flags.log_file or folder / "server.log"
    agent = {
        "Label": LABEL,
        "ProgramArguments": [*program, *as_words(flags), "--", *models],
        "EnvironmentVariables": variables,
        "WorkingDirectory": os.getcwd(),
        "RunAtLoad": True,
        "KeepAlive": True,
        "ThrottleInterval": _RETRY_SECONDS,
        "ExitTimeOut": int(lineup.flags.shutdown_timeout) + _EXIT_SECONDS,
        # Otherwise launchd throttles a job's CPU and disk.
        "ProcessType": "Interactive",
        "StandardOutPath": str(folder / "launchd.log"),
        "StandardErrorPath": str(folder / "launchd.log"),
    }
    _write(agent, folder)
    print(inert(f"Wrote {_agent_path()}"))
    _unload()
    _launchctl("enable", _target())
    if (result := _launchctl("bootstrap", _domain(), str(_agent_path()))).returncode:
        raise UserError(
            f"launchctl did not start the agent: {result.stderr.strip()} "
            "It starts at your next login to the desktop; over ssh, log in there first."
        )
    print(inert(f"The server is starting, and will at each login. Its log is {log_path}"))


def uninstall_agent() -> None:
    if shutil.which("launchctl"):
        _unload()
    try:
        _agent_path().unlink()
    except FileNotFoundError:
        print("No service is installed.")
    except OSError as error:
        raise UserError(f"Cannot remove {_agent_path()}: {error.strerror}. Remove it by hand.") from None
    else:
        print(inert(f"Stopped the service, and removed {_agent_path()}"))


def print_agent_status() -> int:
    """Returns the exit status: 0 only if the server's process runs."""
    if not _agent_path().exists():
        print("No service is installed. Install one with `mlxserve service install MODEL`.")
        return 1
    print(inert(f"Installed in {_agent_path()}"))
    if not shutil.which("launchctl"):
        print(f"{_NO_LAUNCHD} to run it.")
        return 1
    if pid := re.search(r"^\s*pid = (\d+)", _launchctl("print", _target()).stdout, re.MULTILINE):
        print(f"Running as process {pid[1]}. `mlxserve ps` shows its models and address.")
        return 0
    print("Not running. A failed start gives its reason in ~/Library/Logs/mlxserve/launchd.log")
    return 1


def _agent_path() -> Path:
    return Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _target() -> str:
    return f"{_domain()}/{LABEL}"


def _write(agent: dict[str, Any], log_folder: Path) -> None:
    """In one step, and private, since it may hold keys."""
    path = _agent_path()
    try:
        content = plistlib.dumps(agent)
        for folder in (log_folder, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
    except ValueError:
        raise UserError(
            "A name or a variable holds characters that launchd cannot take. Change it."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check that folder's permissions.") from None


def _unload() -> None:
    """`bootout` may return while the server still drains, and `bootstrap` would then fail."""
    _launchctl("bootout", _target())
    deadline = time.monotonic() + _LAUNCHCTL_SECONDS
    while _launchctl("print", _target()).returncode == 0:
        if time.monotonic() > deadline:
            raise UserError("The running service has not stopped yet. Try again when it has.")
        time.sleep(0.2)


def _launchctl(*words: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["launchctl", *words], capture_output=True, text=True, timeout=_LAUNCHCTL_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"`launchctl {words[0]}` does not answer. Log in again, and retry.") from None
