"""Describes a model that the server offers, and the version of its files that a request uses."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mlxserve.checkpoint.stamp import Stamp
from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.request import Output
from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.status import EngineInfo, RunnerName
from mlxserve.server.memory import Reservation
from mlxserve.server.monitoring.cache_misses import CacheMisses
from mlxserve.supervisor.client import REPLACED, EngineClient
from mlxserve.supervisor.request_state import OnPrefill
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

Capability = Literal["completion", "tools", "thinking", "vision", "insert", "embedding", "rerank"]


@dataclass(frozen=True)
class ModelDescription:
    """Holds what a model's headers say, so that it can be listed without being loaded."""

    runner: RunnerName = "paged"
    capabilities: tuple[Capability, ...] = ("completion", "tools")
    architecture: str = ""
    format: str = ""
    quantization: str = ""
    parameters: int = 0
    size_bytes: int = 0
    context_tokens: int = 0
    """The model's own, or what --max-model-len allows. Memory may lower it once the model has loaded."""
    hidden_size: int = 0
    modified_at: float = 0
    digest: str = ""
    """A hash of the files' paths, sizes and times."""


class ServedModel:
    """A name that the server offers, whatever files stand behind it at present."""

    def __init__(
        self,
        name: str,
        engine: EngineClient,
        make_codec: Callable[[], TextCodec],
        defaults: RequestDefaults,
        codec_bytes: Callable[[], int] = lambda: 0,
        aliases: Sequence[str] = (),
        describe: Callable[[], ModelDescription] = ModelDescription,
    ) -> None:
        """`make_codec` reads the files anew, and `codec_bytes` says what that takes. Both block."""
        self.name = name
        self.names = (name, *aliases)
        """A request may use any of these. Replies and metrics have the first."""
        self.defaults = defaults
        """Those of its latest codec, which need not be in memory for them to be reported."""
        self.engine = engine
        self.make_codec = make_codec
        self.codec_bytes = codec_bytes
        self._describe = describe
        self.short_names: Sequence[str] = ()
        """It answers to these too, unless another model does. They are not listed."""
        self.open_requests = 0
        self.is_retired = False
        """Whether the server has stopped offering it. Its open requests still finish."""
        self.version: ModelVersion | None = None
        """None while no codec is in memory."""

    def describe(self) -> ModelDescription:
        """Return what its files said when they were last read, less a vision tower that did not fit."""
        description = self._describe()
        if _has_tower(self.engine):
            return description
        return replace(
            description, capabilities=tuple(each for each in description.capabilities if each != "vision")
        )

    @property
    def max_model_len(self) -> int | None:
        """None until an engine has loaded the present files."""
        info = self.engine.info
        return info.max_model_len if info else None


def _has_tower(engine: "EngineClient | VersionEngine") -> bool:
    """Until an engine has loaded, its files are believed."""
    return engine.info is None or bool(engine.info.images)


class VersionEngine:
    """A model's engine as one version of its files sees it. It refuses work once they have been replaced."""

    def __init__(self, engine: EngineClient, files: Stamp) -> None:
        self._engine = engine
        self._files = files

    @property
    def info(self) -> EngineInfo | None:
        return self._engine.info if self._engine.files == self._files else None

    def admit(self, sequences: int, client: str = "") -> None:
        self._unless_replaced().admit(sequences, client)

    async def describe(self, arrived_at: float) -> EngineInfo:
        return await self._unless_replaced().describe(arrived_at)

    async def generate(
        self, request: EngineRequest, arrived_at: float, on_prefill: OnPrefill
    ) -> AsyncGenerator[Output, None]:
        async with contextlib.aclosing(
            self._unless_replaced().generate(request, arrived_at, on_prefill)
        ) as outputs:
            async for output in outputs:
                yield output

    def _unless_replaced(self) -> EngineClient:
        if self._engine.files != self._files:
            raise EngineUnavailableError(REPLACED)
        return self._engine


class ModelVersion:
    """One version of a model's files, from which a request takes its tokens, its defaults and its engine."""

    def __init__(
        self, model: ServedModel, files: Stamp, codec: TextCodec, size_bytes: int, reservation: Reservation
    ) -> None:
        """`size_bytes` is what reading the codec took. The `reservation` holds what stays, until `drop`."""
        self.name = model.name
        self.files = files
        self.engine = VersionEngine(model.engine, files)
        self.defaults = codec.defaults
        self.cache_misses = CacheMisses(model.name)
        self.size_bytes = size_bytes
        self.users = 0
        """How many requests are open. The codec stays while there are any."""
        self.kept_until = 0.0
        self._codec: TextCodec | None = codec
        self._reservation = reservation
        codec.has_tower = functools.partial(_has_tower, self.engine)
        for name, cache in codec.caches.items():
            cache.try_hold = functools.partial(reservation.try_hold, name)

    def codec(self) -> TextCodec:
        if self._codec is None:  # only work whose request has ended can find this
            raise EngineUnavailableError(f"{self.name} has been unloaded. Send the request again.")
        return self._codec

    @property
    def max_model_len(self) -> int | None:
        """None until the engine has loaded."""
        info = self.engine.info
        return info.max_model_len if info else None

    def clear_caches(self) -> None:
        for cache in self.codec().caches.values():
            cache.clear()
        self.cache_misses.clear()

    def drop(self) -> None:
        self.clear_caches()
        for cache in self.codec().caches.values():
            cache.try_hold = lambda size_bytes: False  # for work that is still winding down
        self._codec = None
        self._reservation.release()
