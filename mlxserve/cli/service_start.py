"""Waits for the service's first start, and explains one that fails."""

import contextlib
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import httpx2

from mlxserve.cli import launchd
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_line
from mlxserve.launcher import child

STALL_SECONDS = 600.0
_POLL_SECONDS = 0.25
_ENDPOINT = re.compile(r"^Endpoint +(\S+)/v1$", re.MULTILINE)
_PROTECTED_IN_HOME = ("Desktop", "Documents", "Downloads", "Library/Mobile Documents", "Library/CloudStorage")
# A file that may not be read often shows as one that is not there.
_UNREADABLE = re.compile(r"not permitted|Permission|No module named|There is no|Cannot read|exit code 78")


class LogTail:
    """Reads what is added to a log from now on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: list[str] = []
        self._offset = path.stat().st_size if path.is_file() else 0

    def read(self) -> list[str]:
        """Returns the whole lines that are new since the last call."""
        added = b""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self._offset)
            added = file.read()
        added = added[: added.rfind(b"\n") + 1]
        self._offset += len(added)
        self.lines += (lines := added.decode(errors="replace").splitlines())
        return lines


def protected_paths(paths: Iterable[Path]) -> list[Path]:
    """Returns those that macOS lets Terminal read once allowed, but not an agent."""
    folders = [Path("/Volumes"), *(Path.home().resolve() / name for name in _PROTECTED_IN_HOME)]
    found = (path for path in map(Path.resolve, paths) if any(map(path.is_relative_to, folders)))
    return list(dict.fromkeys(found))


def wait_until_healthy(output: LogTail, log: LogTail, protected: Sequence[Path]) -> str | None:
    """Returns the server's URL once /health answers, or None if the start has been silent for too long.

    The URL comes from the server's own summary, so that another program on its port cannot pass for it.
    Raises UserError if the server ends.
    """
    deadline = time.monotonic() + STALL_SECONDS
    with httpx2.Client(trust_env=False) as client:
        while time.monotonic() < deadline:
            job = launchd.find_job()
            news = log.read()
            output.read()
            for line in news:
                print(printable_line(f"  {line}"), file=sys.stderr)
            if job is None or job.last_end:
                raise UserError(_explain(job, output, protected))
            if announced := _ENDPOINT.search("\n".join(output.lines)):
                with contextlib.suppress(httpx2.TransportError):
                    if client.get(f"{announced[1]}/health").is_success:
                        return announced[1]
            elif news:
                deadline = time.monotonic() + STALL_SECONDS
            time.sleep(_POLL_SECONDS)
    return None


def protection_advice(protected: Sequence[Path]) -> str:
    return (
        f"macOS keeps an agent out of {', '.join(map(str, protected))} unless you allow it. Move that to a "
        f"plain folder of your home, or add {Path(sys.executable).resolve()} in System Settings > Privacy & "
        "Security > Full Disk Access."
    )


def _explain(job: launchd.LaunchdJob | None, output: LogTail, protected: Sequence[Path]) -> str:
    cause = child.failure(output.lines) or f"launchd reports {job.last_end if job else 'no such agent'}"
    advice = f" {protection_advice(protected)}" if protected and _UNREADABLE.search(cause) else ""
    return f"The service did not start: {cause.rstrip('.')}.{advice} Its output is in {output.path}."
