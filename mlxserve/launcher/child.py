"""Runs a server as the child of another program, which it must not outlive."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Sequence

import psutil

from mlxserve.core.child_process import module_command
from mlxserve.core.settings import exit_grace_seconds
from mlxserve.launcher.settings.flags import CHILD_FLAG
from mlxserve.system import total_memory_bytes

COMMAND = (*module_command("mlxserve"), CHILD_FLAG)
"""Runs `mlxserve` until its standard input closes, as it does even if the parent is killed."""
LOG_LINES = 5
_STOP_SECONDS = 20
_EXIT_CHECK_SECONDS = 0.05


def failure(log_lines: Sequence[str]) -> str:
    """Say why a server did not start: our own message, or else the end of its log."""
    ours = [line.removeprefix("error: ") for line in log_lines if line.startswith("error: ")]
    return " ".join(ours or log_lines[-LOG_LINES:])


def stop(process: psutil.Popen) -> None:
    """Ends a server and all that it started. Its engines get time to unwire their memory."""
    children = []
    with contextlib.suppress(psutil.NoSuchProcess):
        children = process.children(recursive=True)
        process.terminate()
    try:
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        _signal([process], signal.SIGKILL)
        if process.stdin:
            process.stdin.close()
    _signal(children, signal.SIGTERM)
    _signal(children, signal.SIGCONT)
    deadline = time.monotonic() + exit_grace_seconds(total_memory_bytes())
    while any(map(_is_alive, children)) and time.monotonic() < deadline:
        time.sleep(_EXIT_CHECK_SECONDS)
    _signal(children, signal.SIGKILL)


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_with_input() -> None:
    """Make this process, the child, stop when its standard input closes. The rest of it gets an empty one."""
    parent = os.dup(0)
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), 0)

    def watch() -> None:
        while os.read(parent, 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="input", daemon=True).start()
