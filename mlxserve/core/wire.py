"""Defines the messages between the front process and its engine, and their framing.

They are pickled: both ends are ours, and the socket pair has no address for anyone else to reach.
"""

import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlxserve.core.request import Request
from mlxserve.core.scheduler.scheduler import EngineEvent
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo, EngineInfo, EngineStats

_LENGTH = struct.Struct("<Q")
# The fields of a Request that may be large, and that the sequences of one HTTP request may have in common.
_SHARED_FIELDS = ("prompt", "grammar", "stop_token_ids", "message_ends", "cache_salt", "logit_bias")


@dataclass(frozen=True, slots=True)
class DescribeDevice:
    """Asks, in place of EngineSettings as the first message, for DeviceInfo. The process then exits."""


@dataclass(frozen=True, slots=True)
class Add:
    """Gives the engine a request."""

    request_id: int
    request: Request
    arrived_at: float
    """Seconds since 1970. It sets the engine's place in the line for memory."""
    repeated: tuple[str, ...] = ()
    """These fields are left out of `request`, as the last Add had the same. FrameReader restores them."""

    def after(self, previous: Request | None) -> "Add":
        """Returns this message without what it repeats, so that a prompt with `n` copies is sent once."""
        if previous is None:
            return self
        before, now = _shared(previous), _shared(self.request)
        repeated = tuple(name for name in _SHARED_FIELDS if before[name] == now[name])
        return replace(self, request=_with(self.request, dict.fromkeys(repeated)), repeated=repeated)


def _shared(request: Request) -> dict[str, Any]:
    return {
        name: getattr(request.sampling if name == "logit_bias" else request, name) for name in _SHARED_FIELDS
    }


def _with(request: Request, shared: dict[str, Any]) -> Request:
    sampling = replace(request.sampling, logit_bias=shared.pop("logit_bias", request.sampling.logit_bias))
    return replace(request, sampling=sampling, **shared)


@dataclass(frozen=True, slots=True)
class Cancel:
    """Ends a request, if the engine still has it."""

    request_id: int


@dataclass(frozen=True, slots=True)
class Forget:
    """Takes the pages and snapshots with these keys out of the prefix cache."""

    keys: frozenset[bytes]


@dataclass(frozen=True, slots=True)
class Progress:
    """Reports how far loading has come."""

    label: str
    done_bytes: int = 0
    total_bytes: int = 0
    """Zero for a stage of unknown length."""


@dataclass(frozen=True, slots=True)
class Log:
    """Passes one of the engine's log records to the front process."""

    level: int
    text: str


@dataclass(frozen=True, slots=True)
class Report:
    """Carries a step's outputs and failures, and the engine's counts."""

    events: list[EngineEvent]
    stats: EngineStats
    prefilled: Mapping[int, int] = field(default_factory=dict)
    """For each request whose prompt is being read: how many of its tokens have been."""


@dataclass(frozen=True, slots=True)
class Ping:
    """Asks an idle engine for a report, which it sends for any message."""


@dataclass(frozen=True, slots=True)
class Stepping:
    """Names the requests that the device works on from now on, so that a crash can be traced to them."""

    request_ids: frozenset[int]


@dataclass(frozen=True, slots=True)
class Wiring:
    """Says that the engine is about to wire this much memory, which takes time now and again at its exit."""

    size_bytes: int


@dataclass(frozen=True, slots=True)
class Fatal:
    """Says why the engine is about to exit with an error."""

    message: str


@dataclass(frozen=True, slots=True)
class Unloading:
    """Says that the engine exits to make room for another. It has begun none of its open requests."""


ToEngine = EngineSettings | DescribeDevice | Add | Cancel | Forget | Ping
FromEngine = DeviceInfo | Progress | Log | EngineInfo | Report | Stepping | Wiring | Fatal | Unloading


def encode(message: ToEngine | FromEngine) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class FrameReader:
    """Turns a byte stream, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._last_shared: dict[str, Any] = {}

    def feed(self, data: bytes) -> list[object]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._completed(pickle.loads(self._buffer[_LENGTH.size : end])))
            del self._buffer[:end]
        return messages

    def _completed(self, message: object) -> object:
        if not isinstance(message, Add):
            return message
        request = _with(message.request, {name: self._last_shared[name] for name in message.repeated})
        self._last_shared = _shared(request)
        return replace(message, request=request, repeated=())
