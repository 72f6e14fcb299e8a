"""A stand-in for launchctl that really runs an agent, with nothing of its caller's environment.

$HOME/desktop exists while someone is logged in at the screen. It holds "refuses" if ssh may not load agents
there. A loaded agent is a folder $HOME/jobs/DOMAIN. It is started once, and not kept alive.
"""

import contextlib
import os
import plistlib
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

HOME = Path(os.environ["HOME"])
DESKTOP = HOME / "desktop"


def bootstrap(kind, job, path):
    agent = plistlib.loads(Path(path).read_bytes())
    if kind == "gui" and DESKTOP.read_text() == "refuses":
        return 125
    session = {"gui": "Aqua", "user": "Background"}[kind]
    if job.exists() or agent.get("LimitLoadToSessionType", "Aqua") != session:
        print("Bootstrap failed: 5: Input/output error", file=sys.stderr)
        return 5
    job.mkdir(parents=True)
    with open(agent["StandardOutPath"], "a") as output:
        script = '"$@" & echo $! >"$0/pid"; wait $!; echo $? >"$0/status"'
        subprocess.Popen(
            ["/bin/sh", "-c", script, job, *agent["ProgramArguments"]],
            cwd=agent["WorkingDirectory"],
            env={"HOME": str(HOME), "PATH": "/usr/bin:/bin"} | agent["EnvironmentVariables"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    wait_for(job / "pid")
    return 0


def read(path):
    return path.read_text().strip() if path.exists() else ""


def wait_for(path):
    deadline = time.monotonic() + 60
    while not read(path):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def main(verb, target, *paths):
    kind, _, *label = target.split("/")
    job = HOME / "jobs" / kind
    if kind == "gui" and not DESKTOP.exists():
        return 125
    if verb == "bootstrap":
        return bootstrap(kind, job, *paths)
    if verb == "enable" or not label:
        return 0
    if not job.exists():
        return 113
    status = read(job / "status")
    if verb == "print":
        print(f"{target} = {{\n\tlast exit code = {status or '(never exited)'}")
        print("}" if status else f"\tpid = {read(job / 'pid')}\n}}")
    elif verb == "bootout":
        if not status:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(read(job / "pid")), signal.SIGTERM)
            wait_for(job / "status")
        shutil.rmtree(job)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
