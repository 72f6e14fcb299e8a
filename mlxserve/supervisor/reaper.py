"""Ends an engine whose front process has died.

An engine exits when its socket closes, unless it is stuck or suspended. A thread of its own could be kept
from Python's lock, and macOS has no signal for a parent's death. So a shell waits outside.
"""

import asyncio
import contextlib
import math
from typing import Self

# Its input gives the grace in seconds, and ends with this process. The engine then has three seconds to
# finish writing its disk cache, and the grace to unwire its memory.
_SCRIPT = """
group="-$1" grace="$2"
while read -r seconds; do grace="$seconds"; done
wait_for_exit() {
    quarters=$((4 * $1))
    while [ "$quarters" -gt 0 ]; do
        kill -s 0 -- "$group" || exit
        command -p sleep 0.25
        quarters=$((quarters - 1))
    done
}
wait_for_exit 3
kill -s TERM -- "$group"
kill -s CONT -- "$group"
wait_for_exit "$grace"
kill -s KILL -- "$group"
"""


class Reaper:
    """The shell that watches one engine's process group."""

    def __init__(self, shell: asyncio.subprocess.Process, grace_seconds: int) -> None:
        assert shell.stdin is not None
        self._shell, self._input = shell, shell.stdin
        self._grace_seconds = grace_seconds

    @classmethod
    async def start(cls, process_group: int, grace_seconds: float) -> Self:
        seconds = math.ceil(grace_seconds)
        shell = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _SCRIPT, "mlxserve-reaper", str(process_group), str(seconds)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        return cls(shell, seconds)

    def extend_grace(self, grace_seconds: float) -> None:
        if (seconds := math.ceil(grace_seconds)) > self._grace_seconds and not self._input.is_closing():
            self._grace_seconds = seconds
            self._input.write(b"%d\n" % seconds)

    def take_over(self) -> None:
        """Has the shell end the engine, as if this process had died."""
        self._input.close()

    async def dismiss(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._shell.kill()
        await self._shell.wait()
