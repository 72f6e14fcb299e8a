"""Runs a rank on a machine other than the server's, and ends it if it is suspended and cannot end itself.

ssh runs `python -m mlxserve.launcher.rank_watchdog`, with an invitation as its input.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from mlxserve.core.child_process import module_command
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import DISMISSED, GROUP_LOST, REFUSED, WORKER_MODULE, Invitation, explain_status
from mlxserve.core.settings import exit_grace_seconds
from mlxserve.launcher.home import home_folder
from mlxserve.power import StayAwake
from mlxserve.supervisor.process import ENVIRONMENT
from mlxserve.system import is_stopped, total_memory_bytes

_CHECK_SECONDS = 0.2
_SUSPENDED_SECONDS = 10


def run_rank(
    invitation: Invitation, on_lost: Callable[[str], None], is_wanted: Callable[[], bool] = lambda: True
) -> int:
    """Returns the rank's exit status. What it says goes to our output; `on_lost` hears what it cannot say."""
    invitation = replace(invitation, home=str(home_folder()), server_pid=os.getpid())
    command = module_command(WORKER_MODULE)
    # No request could wake this Mac, so it stays awake throughout. Its own group keeps Ctrl-C from the rank.
    with (
        StayAwake(),
        subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, env=ENVIRONMENT | dict(os.environ), process_group=0
        ) as rank,
    ):
        try:
            assert rank.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                rank.stdin.write(invitation.as_line())
            return _watch(rank, on_lost, is_wanted)
        finally:
            _end(rank)


def _end(rank: subprocess.Popen[bytes]) -> None:
    """Ends the rank, with time to unwire as much memory as this machine has."""
    rank.terminate()
    rank.send_signal(signal.SIGCONT)
    try:
        rank.wait(exit_grace_seconds(total_memory_bytes()))
    except subprocess.TimeoutExpired:
        rank.kill()


def _watch(
    rank: subprocess.Popen[bytes], on_lost: Callable[[str], None], is_wanted: Callable[[], bool]
) -> int:
    suspended_seconds = 0.0
    while (status := rank.poll()) is None:
        if not is_wanted():
            return DISMISSED
        suspended_seconds = suspended_seconds + _CHECK_SECONDS if is_stopped(rank.pid) else 0
        if suspended_seconds > _SUSPENDED_SECONDS:
            on_lost(f"it was suspended for {_SUSPENDED_SECONDS} s")
            return GROUP_LOST
        time.sleep(_CHECK_SECONDS)
    if status < 0:
        on_lost(explain_status(status, ""))
    return status


def _ssh_is_connected() -> bool:
    return not select.select([0], [], [], 0)[0] or bool(os.read(0, 1))


def main() -> None:
    try:
        invitation = Invitation.from_line(sys.stdin.buffer.readline())
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    status = run_rank(invitation, lambda cause: print(cause, file=sys.stderr), _ssh_is_connected)
    sys.exit(status if status >= 0 else GROUP_LOST)


if __name__ == "__main__":
    main()
