"""The server's view of an engine."""

from collections.abc import AsyncGenerator
from typing import Protocol

from mlxserve.core.request import Output, Request
from mlxserve.core.status import EngineInfo, EngineStats


class EngineClient(Protocol):
    """Used from the server's event loop only."""

    @property
    def info(self) -> EngineInfo | None:
        """None until the model has loaded for the first time."""

    @property
    def stats(self) -> EngineStats: ...

    def problem(self) -> str | None:
        """Why the engine is not healthy, or None when it is loaded, warm and making progress."""

    def admit(self, sequences: int) -> EngineInfo:
        """Raise EngineUnavailableError unless this many more sequences can be queued now."""

    def memory_used_bytes(self) -> int: ...

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Yield outputs up to the one with a finish reason. Closing the generator cancels the request.

        Raises EngineUnavailableError or RequestFailedError.
        """
