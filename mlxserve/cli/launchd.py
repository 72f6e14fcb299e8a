"""Writes, loads and inspects the launchd agent, through `launchctl`."""

import contextlib
import os
import plistlib
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from mlxserve.core.errors import UserError
from mlxserve.core.files import atomic_write

LABEL = "mlxserve.server"
AGENT_VARIABLE = "MLXSERVE_UNDER_LAUNCHD"
"""Set for the agent's server, whose exit status tells launchd whether to start it again."""
SESSION_KEY = "LimitLoadToSessionType"
_LAUNCHCTL_SECONDS = 120
_POLL_SECONDS = 0.2
# "Domain does not support specified action": nobody is logged in at the desktop.
_NO_DESKTOP_STATUS = 125

Agent = dict[str, Any]
"""The keys of a launchd.plist."""


@dataclass(frozen=True)
class LaunchdJob:
    """What launchd says of the loaded agent."""

    pid: int | None
    last_end: str | None
    """How its process last ended, such as "exit code 1", if it ever has."""


def is_available() -> bool:
    return shutil.which("launchctl") is not None


def agent_path() -> Path:
    return Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"


def read_agent() -> Agent | None:
    """Returns the installed agent, or None if there is none that can be read."""
    with contextlib.suppress(OSError, ValueError, ExpatError):
        if isinstance(agent := plistlib.loads(agent_path().read_bytes()), dict):
            return agent
    return None


def check_agent(agent: Agent) -> None:
    try:
        plistlib.dumps(agent)
    except ValueError:
        raise UserError(
            "A name or a variable holds characters that launchd cannot take. Change it."
        ) from None


def load(agent: Agent) -> bool:
    """Writes the agent and starts it. Returns whether it runs in the desktop's session.

    That session exists only while the user is logged in at the screen. Over ssh there is still a
    background session, which takes only an agent that asks for it.
    """
    desktop, background = _domains()
    agent = {key: value for key, value in agent.items() if key != SESSION_KEY}
    has_desktop = _launchctl("print", desktop).returncode == 0
    if has_desktop:
        result = _bootstrap(desktop, agent)
        has_desktop = result.returncode != _NO_DESKTOP_STATUS
    if not has_desktop:
        result = _bootstrap(background, agent | {SESSION_KEY: "Background"})
    if result.returncode:
        raise UserError(
            f"launchctl did not start the agent: {result.stderr.strip().rstrip('.')}. Run this without sudo, "
            "and check that System Settings > General > Login Items allows Python in the background."
        )
    return has_desktop


def unload() -> None:
    """Stops the agent in either session, and waits: `bootstrap` would fail while the server still drains."""
    seconds = _LAUNCHCTL_SECONDS + (read_agent() or {}).get("ExitTimeOut", 0)
    deadline = time.monotonic() + seconds
    for domain in _domains():
        _launchctl("bootout", f"{domain}/{LABEL}", seconds=seconds)
    while find_job():
        if time.monotonic() > deadline:
            raise UserError("The running service has not stopped yet. Try again when it has.")
        time.sleep(_POLL_SECONDS)


def find_job() -> LaunchdJob | None:
    """Returns None if the agent is loaded in neither session."""
    for domain in _domains():
        if (result := _launchctl("print", f"{domain}/{LABEL}")).returncode == 0:
            pid = re.search(r"^\tpid = (\d+)", result.stdout, re.MULTILINE)
            end = re.search(r"^\tlast (exit code|terminating signal) = (\w.*)", result.stdout, re.MULTILINE)
            return LaunchdJob(int(pid[1]) if pid else None, f"{end[1]} {end[2]}" if end else None)
    return None


def _domains() -> tuple[str, str]:
    return f"gui/{os.getuid()}", f"user/{os.getuid()}"


def _bootstrap(domain: str, agent: Agent) -> subprocess.CompletedProcess[str]:
    _write(agent)
    _launchctl("enable", f"{domain}/{LABEL}")
    return _launchctl("bootstrap", domain, str(agent_path()))


def _write(agent: Agent) -> None:
    """Writes the file in one step, and for its owner alone, since it may hold keys."""
    path = agent_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(plistlib.dumps(agent))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check that folder's permissions.") from None


def _launchctl(*words: str, seconds: float = _LAUNCHCTL_SECONDS) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["launchctl", *words], capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"`launchctl {words[0]}` does not answer. Log in again, and retry.") from None
