"""Defines the messages between ranks, as JSON that is checked against these types. None has a token."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.wire import Log, Progress


@dataclass(frozen=True)
class Hello:
    """Introduces a worker. Every version must keep this and `Dismissal` as they are."""

    rank: int
    version: str


@dataclass(frozen=True)
class Dismissal:
    """Ends the connection, from either side."""

    reason: str | None = None
    """None when the server stops."""


@dataclass(frozen=True)
class Heartbeat:
    """Shows that a rank is alive, and whether it makes progress."""

    collectives: int
    cpu_seconds: float


@dataclass(frozen=True)
class Orders:
    """Tells a worker which model to open, and with which settings."""

    settings: EngineSettings
    home_folder: str
    """The user's, on rank 0's machine. A model under it is also looked for under the worker's."""


@dataclass(frozen=True)
class WorkerInfo:
    """Describes a worker's device and weights, for rank 0 to compare with its own."""

    pid: int
    device: DeviceInfo
    limit_bytes: int
    weights_digest: str
    addresses: tuple[str, ...]
    """Where the back end may listen."""


@dataclass(frozen=True)
class Connect:
    """Tells a worker to form MLX's group, and then to load."""

    addresses: tuple[tuple[str, ...], ...]
    nonce: int


@dataclass(frozen=True)
class WorkerLoaded:
    """Reports that a worker has loaded its share, and what that took."""

    arithmetic: str
    """The types of activations and KV."""
    weights_bytes: int
    process_bytes: int


@dataclass(frozen=True)
class Begin:
    """Tells a worker to reserve its scratch and start serving."""

    scratch_bytes: int
    """As rank 0 measured it, with the same layers."""


@dataclass(frozen=True)
class Done:
    """Confirms that a worker has carried out an order."""

    pass


@dataclass(frozen=True)
class RunStep:
    """Tells a worker to run a step. Like `Step` it carries only changes, so it does not grow with depth."""

    ended: tuple[int, ...]
    spans: tuple[tuple[int, int, int, tuple[int, ...]], ...]
    """In row order: a sequence, its first position, its number of rows, and its new pages."""


@dataclass(frozen=True)
class Reserve:
    """Tells a worker to grow its pool to this size, and to answer with `Done`."""

    pages: int


@dataclass(frozen=True)
class Shrink:
    """Tells a worker to move pages and shrink its pool, and to answer with `Done`."""

    pages: int
    moves: dict[int, int]


@dataclass(frozen=True)
class Transfer:
    """Moves pages to or from rank 0's disk cache, in one collective."""

    direction: Literal["read", "write"]
    pages: tuple[int, ...]


@dataclass(frozen=True)
class Needs:
    """Gives rank 0's entry in its ledger, in pages, for the worker to make in its own."""

    pool: int
    floor: int
    demand: int
    promised: int
    lendable: int
    since: float


@dataclass(frozen=True)
class Allowance:
    """Answers `Needs` with the worker's `Share`, in pages."""

    pool: int
    room: int
    ceiling: int
    must_unload: bool
    holdings: str


@dataclass(frozen=True)
class Grow:
    """Asks a worker to claim a larger pool in its ledger."""

    least_pages: int
    most_pages: int


@dataclass(frozen=True)
class Grown:
    """Answers `Grow` with the size that the worker may hold."""

    pages: int


RankMessage = (
    Hello | Dismissal | Heartbeat | Orders | WorkerInfo | Connect | Progress | Log | WorkerLoaded
    | Begin | Done | RunStep | Reserve | Shrink | Transfer | Needs | Allowance | Grow | Grown
)  # fmt: skip
_ADAPTERS: dict[bytes, TypeAdapter[Any]] = {
    kind.__name__.encode(): TypeAdapter(kind) for kind in get_args(RankMessage)
}


def encode(message: RankMessage) -> bytes:
    kind = type(message).__name__.encode()
    return kind + b" " + _ADAPTERS[kind].dump_json(message)


def decode(data: bytes) -> RankMessage:
    """Returns the message, and raises ValueError for anything else."""
    kind, _, body = data.partition(b" ")
    if kind not in _ADAPTERS:
        raise ValueError("there is no such message")
    message: RankMessage = _ADAPTERS[kind].validate_json(body, strict=True)
    return message
