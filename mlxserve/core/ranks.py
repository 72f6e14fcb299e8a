"""Describes where the ranks of one model run, and how a rank is asked to join."""

import json
import signal
from dataclasses import asdict, dataclass
from typing import Literal, Self

from mlxserve.core.errors import UserError
from mlxserve.core.units import KIB

SECRET_VARIABLE = "MLXSERVE_RANK_SECRET"
DEFAULT_PORT = 29500
WORKER_MODULE, WATCHDOG_MODULE = "mlxserve.runtime.ranks.worker", "mlxserve.launcher.rank_watchdog"
CONNECTING = "Connecting the ranks"
"""The stage of a start in which MLX forms its group, which alone uses the RDMA devices."""
LOOPBACK = "127.0.0.1"
# A rank's exit status tells its watchdog whether to join again.
DISMISSED, REFUSED, GROUP_LOST = 0, 3, 4
_LEAST_SECRET_CHARS = 16
# A ring gathers in half the rounds in which it sums, and for so few bytes only the rounds count.
GATHERED_BYTES = 32 * KIB
FIRST_MACOS_WITH_LOCAL_NETWORK = 15
LOCAL_NETWORK_REMEDY = (
    "macOS keeps a program that launchd or tmux started off the local network (error 65, No route to host) "
    "until you allow it in System Settings > Privacy & Security > Local Network. One that is started "
    "directly in Terminal or over ssh needs no permission."
)

RankBackend = Literal["ring", "jaccl", "jaccl-ring"]


@dataclass(frozen=True)
class Host:
    """An entry of MLX's hostfile. Ranks with the same `name` share a machine."""

    name: str = "localhost"
    ips: tuple[str, ...] = (LOOPBACK,)
    rdma: tuple[str | tuple[str, ...] | None, ...] = ()
    """The devices that lead to each rank."""


@dataclass(frozen=True)
class RankSettings:
    """Says where a model's ranks run and how they connect."""

    hosts: tuple[Host, ...]
    """One for each rank. The first is this machine."""
    expert_parallel: bool = False
    backend: RankBackend = "ring"
    environment: tuple[tuple[str, str], ...] = ()
    address: tuple[str, int] = (LOOPBACK, 0)
    """Where rank 0 listens until all have joined. Port 0 takes a free one."""
    by_hand: bool = False
    """Whether `mlxserve worker` brings the other ranks."""
    address_is_given: bool = False
    """Whether the user chose `address`. If not, a rank that cannot reach it joins at another."""

    @property
    def size(self) -> int:
        return len(self.hosts)

    def beside(self, rank: int) -> list[int]:
        """Return the ranks on the machine of this one, itself included."""
        return [other for other, host in enumerate(self.hosts) if host.name == self.hosts[rank].name]

    def label(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank].name}"


@dataclass(frozen=True)
class Invitation:
    """Holds what a rank needs to join rank 0.

    A rank reads it from its standard input, since anyone can read a command line.
    """

    host: str
    port: int
    rank: int
    secret: str
    timeout_seconds: float = 20
    """How long it tries to reach rank 0."""
    # The rest overrides rank 0's settings with those of this machine.
    model_path: str | None = None
    memory_limit_bytes: int | None = None
    memory_utilization: float | None = None
    threads: int | None = None
    home: str | None = None
    server_pid: int = 0
    """Under which `ps` lists it."""

    def as_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        try:
            return cls(**json.loads(line))
        except (ValueError, TypeError):
            raise UserError(
                "Its invitation cannot be read. Install the same version of mlxserve on every machine."
            ) from None


def checked_secret(secret: str | None) -> str:
    if len(secret := (secret or "").strip()) < _LEAST_SECRET_CHARS:
        raise UserError(
            f"Ranks that join by hand need a shared secret. Set {SECRET_VARIABLE} to the same "
            f"{_LEAST_SECRET_CHARS} characters or more on every machine; `openssl rand -hex 16` makes some."
        )
    return secret


def explain_status(status: int, last_line: str) -> str:
    """Say why a rank's process ended, with no full stop."""
    if status < 0:
        return f"it was ended by the signal '{signal.strsignal(-status)}'"
    return last_line.strip().rstrip(".") or f"it exited with status {status}"
