"""The `worker` command joins a server as one of its ranks, and again whenever that server restarts them."""

import logging
import math
import os
import signal
import sys
import time

from mlxserve.catalog.locate import locate
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import DISMISSED, REFUSED, SECRET_VARIABLE, Invitation, checked_secret
from mlxserve.launcher import logs
from mlxserve.launcher.progress import ProgressDisplay
from mlxserve.launcher.rank_watchdog import run_rank
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.hostfile import parse_address

logger = logging.getLogger(__name__)

_LEAST_ROUND_SECONDS = 2


def run_worker(address: str, rank: int, model: str | None, flags: ServerFlags, timeout_seconds: float) -> int:
    """Returns the exit status."""
    logs.log_to_terminal()
    host, port = parse_address(address, "ADDRESS")
    secret = checked_secret(os.environ.get(SECRET_VARIABLE))
    if not 0 < timeout_seconds < math.inf:
        raise UserError("--timeout must be a number of seconds above 0, such as 600.")
    with ProgressDisplay() as progress:
        path = str(locate(model, progress).absolute()) if model else None
    memory = flags.memory()
    invitation = Invitation(
        host, port, rank, secret, timeout_seconds, path, memory.limit_bytes, memory.utilization, flags.threads
    )
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    try:
        while True:
            logger.info("Joining %s:%d as rank %d.", host, port, rank)
            began_at = time.monotonic()
            status = run_rank(invitation, lambda cause: logger.error("Rank %d was lost: %s.", rank, cause))
            if status in (DISMISSED, REFUSED):
                return int(status == REFUSED)
            time.sleep(max(began_at + _LEAST_ROUND_SECONDS - time.monotonic(), 0))
    except KeyboardInterrupt:
        return 0
