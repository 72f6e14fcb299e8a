"""How long an engine gets to exit by itself before it is killed."""

from mlxserve.core.units import GIB

_LEAST_SECONDS = 5
# Other servers report up to a minute for 160 GB.
_UNWIRED_BYTES_PER_SECOND = 2 * GIB


def exit_grace_seconds(wired_bytes: int) -> float:
    """Returns the time allowed for unwiring this much memory.

    A process that is killed while it holds much wired memory can leave that memory unusable until a reboot.
    """
    return _LEAST_SECONDS + wired_bytes / _UNWIRED_BYTES_PER_SECOND
