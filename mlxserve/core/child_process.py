"""Runs a child process to its end and reads what it reported.

The front process must not import MLX, and a kernel under test may crash or hang, so such work gets a child.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_KILL_SECONDS = 1


@dataclass(frozen=True)
class ChildResult:
    """How a child ended, and what it had printed by then."""

    status: int | None
    """None if its time ran out, and negative for a signal."""
    output: bytes
    last_error: str
    """The last line of its standard error."""

    def json_lines(self, mark: str = "") -> list[Any]:
        """Return the JSON that follows `mark` in each line. A library's output and cut lines are skipped."""
        values = []
        for line in self.output.decode(errors="replace").split("\n"):
            with contextlib.suppress(ValueError):
                values.append(json.loads(line.partition(mark)[2] if mark else line))
        return values


def module_command(module: str) -> tuple[str, ...]:
    """Return the command that runs a module in this Python, which then ignores the current folder's files."""
    return (sys.executable, "-P", "-m", module)


def run_child(
    command: Sequence[str],
    limit_seconds: float,
    *,
    given: bytes = b"",
    environment: Mapping[str, str] | None = None,
    own_group: bool = False,
) -> ChildResult:
    """Run a command with `given` as its input, and kill it at the limit. Raises OSError if it cannot start.

    With `own_group`, all that it started is killed too. Otherwise it stays in our process group, and so ends
    when that is killed.
    """
    pipe = subprocess.PIPE
    child = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=own_group
    )
    try:
        output, errors = child.communicate(given, limit_seconds)
        return ChildResult(child.returncode, output, _last_line(errors))
    except subprocess.TimeoutExpired as expired:
        return ChildResult(None, expired.stdout or b"", _last_line(expired.stderr or b""))
    finally:
        if child.poll() is None:
            # A process that is stuck in the GPU's driver may not even die, so the wait is short.
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                (os.killpg if own_group else os.kill)(child.pid, signal.SIGKILL)
                child.wait(_KILL_SECONDS)
        for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
            with contextlib.suppress(BrokenPipeError):
                stream.close()


def _last_line(text: bytes) -> str:
    return text.decode(errors="replace").strip().rpartition("\n")[2]
