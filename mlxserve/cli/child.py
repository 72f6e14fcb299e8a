"""A server as the child of another program, which it does not outlive."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Sequence

import psutil

COMMAND = (sys.executable, "-P", "-m", "mlxserve.cli.child")
"""`mlxserve`, until its standard input closes. The system closes that pipe even if the parent is killed."""
LOG_LINES = 5
_STOP_SECONDS = 20


def failure(log_lines: Sequence[str]) -> str:
    """Why a server did not start: our own message, or else the end of its log."""
    ours = [line.removeprefix("error: ") for line in log_lines if line.startswith("error: ")]
    return " ".join(ours or log_lines[-LOG_LINES:])


def stop(process: psutil.Popen) -> None:
    children = []
    with contextlib.suppress(psutil.NoSuchProcess):
        children = process.children(recursive=True)
        process.terminate()
    try:
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        for member in (process, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        if process.stdin:
            process.stdin.close()


def _end_with_input() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from mlxserve.cli.main import main

    threading.Thread(target=_end_with_input, daemon=True).start()
    main()
