"""The server's view of an engine."""

from collections.abc import AsyncGenerator
from typing import Literal, Protocol

from mlxserve.core.request import Output, Request
from mlxserve.core.status import EngineInfo, EngineStats

State = Literal["loading", "ready", "unloaded", "failed"]
"""The last two are those of a model that loads on demand. Its next request loads it."""


class EngineClient(Protocol):
    """Used from the server's event loop only."""

    @property
    def info(self) -> EngineInfo | None:
        """None until the model has loaded for the first time."""

    @property
    def state(self) -> State: ...

    @property
    def stats(self) -> EngineStats: ...

    def problem(self) -> str | None:
        """Why the engine is not healthy, or None when it makes progress or will load on demand."""

    def admit(self, sequences: int) -> None:
        """Raise EngineUnavailableError unless this many more sequences can be queued now."""

    async def describe(self, arrived_at: float) -> EngineInfo:
        """Admits one sequence, and loads the model if it never was. `arrived_at` is seconds since 1970."""

    async def forget(self, keys: frozenset[bytes]) -> None:
        """Removes the pages and snapshots with these keys from memory and disk. It loads no model."""

    def generate(self, request: Request, arrived_at: float) -> AsyncGenerator[Output, None]:
        """Yield outputs up to the one with a finish reason. Closing the generator cancels the request.

        Raises EngineUnavailableError or RequestFailedError.
        """
