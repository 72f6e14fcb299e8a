"""What the control channel carries, as JSON that is checked against these types. No token is among it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.wire import Log, Progress


@dataclass(frozen=True)
class Hello:
    """A worker's first message. Every version must keep it and `Dismissal` as they are."""

    rank: int
    version: str


@dataclass(frozen=True)
class Dismissal:
    """The last message of either side."""

    reason: str | None = None
    """None when the server stops."""


@dataclass(frozen=True)
class Heartbeat:
    collectives: int
    cpu_seconds: float


@dataclass(frozen=True)
class Orders:
    settings: EngineSettings
    home_folder: str
    """The user's, on rank 0's machine. A model under it is also looked for under the worker's."""


@dataclass(frozen=True)
class Offer:
    pid: int
    device: DeviceInfo
    limit_bytes: int
    weights_digest: str
    addresses: tuple[str, ...]
    """Where the back end may listen."""


@dataclass(frozen=True)
class Connect:
    """Form MLX's group, then load."""

    addresses: tuple[tuple[str, ...], ...]
    nonce: int


@dataclass(frozen=True)
class Loaded:
    arithmetic: str
    """The types of activations and KV."""
    weights_bytes: int
    process_bytes: int


@dataclass(frozen=True)
class Begin:
    scratch_bytes: int
    """As rank 0 measured it, with the same layers."""


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Run:
    """A step. Like `Step` it carries only changes, so its size does not grow with depth."""

    ended: tuple[int, ...]
    spans: tuple[tuple[int, int, int, tuple[int, ...]], ...]
    """In row order: a sequence, its first position, its number of rows, and its new pages."""


@dataclass(frozen=True)
class Reserve:
    """Grow the pool to this size, and answer with `Done`."""

    pages: int


@dataclass(frozen=True)
class Shrink:
    pages: int
    moves: dict[int, int]


@dataclass(frozen=True)
class Transfer:
    """Pages go to or come from rank 0's disk cache, in one collective."""

    direction: Literal["read", "write"]
    pages: tuple[int, ...]


@dataclass(frozen=True)
class Needs:
    """Rank 0's entry in its ledger, in pages, for the worker to make in its own."""

    pool: int
    floor: int
    demand: int
    promised: int
    since: float


@dataclass(frozen=True)
class Allowance:
    """The worker's `Share`, in pages."""

    pool: int
    room: int
    ceiling: int
    must_unload: bool
    holdings: str


@dataclass(frozen=True)
class Grow:
    least_pages: int
    most_pages: int


@dataclass(frozen=True)
class Grown:
    pages: int


Message = (
    Hello | Dismissal | Heartbeat | Orders | Offer | Connect | Progress | Log | Loaded | Begin | Done
    | Run | Reserve | Shrink | Transfer | Needs | Allowance | Grow | Grown
)  # fmt: skip
_ADAPTERS: dict[bytes, TypeAdapter[Any]] = {
    kind.__name__.encode(): TypeAdapter(kind) for kind in get_args(Message)
}


def encode(message: Message) -> bytes:
    kind = type(message).__name__.encode()
    return kind + b" " + _ADAPTERS[kind].dump_json(message)


def decode(data: bytes) -> Message:
    """Raises ValueError for anything else."""
    kind, _, body = data.partition(b" ")
    if kind not in _ADAPTERS:
        raise ValueError("there is no such message")
    message: Message = _ADAPTERS[kind].validate_json(body, strict=True)
    return message
