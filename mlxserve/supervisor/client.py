"""Defines what the server may ask of a model's engine."""

from collections.abc import AsyncGenerator
from typing import Literal, Protocol

from mlxserve.checkpoint.stamp import Stamp
from mlxserve.core.request import Output, Request
from mlxserve.core.status import EngineInfo, EngineStats
from mlxserve.supervisor.request_state import OnPrefill

State = Literal["loading", "ready", "unloaded", "failed"]
"""A model that is "unloaded" is loaded by its next request, and so is an on-demand one that has "failed"."""
REPLACED = "The model's files were replaced during this request. Send it again, and the new model answers."


class EngineClient(Protocol):
    """Queues requests on one model's engine and reports its state. Use it from the event loop only."""

    @property
    def info(self) -> EngineInfo | None:
        """What the engine said of itself, or None until one has loaded the present files."""

    @property
    def state(self) -> State: ...

    @property
    def stats(self) -> EngineStats: ...

    @property
    def on_demand(self) -> bool: ...

    @property
    def queue_seconds(self) -> float:
        """How long a load may wait for memory."""

    @property
    def loading_seconds(self) -> float:
        """All the time that it has spent in the state "loading" so far."""

    @property
    def files(self) -> Stamp:
        """The version of the model's files that the engine serves, or that the next one will."""

    @property
    def unloads_in_seconds(self) -> float:
        """How long it stays loaded if no further request comes, which may be infinite."""

    def keep_for(self, seconds: float) -> None:
        """Sets how long a loaded on-demand model stays without a request, until it next unloads."""

    async def load(self, arrived_at: float) -> None:
        """Returns once the model is loaded. Raises EngineUnavailableError if it cannot be."""

    async def unload(self) -> None:
        """Unloads any model until its next request. If it has open requests, that happens when they end."""

    async def check_files(self) -> None:
        """Looks at the files. If they have changed, it fails the open requests and replaces the engine."""

    async def unload_if_idle(self) -> bool:
        """Ends the engine of an on-demand model that has no request, and returns whether it did."""

    def problem(self) -> str | None:
        """Why the engine is not healthy, or None when it makes progress or will load on demand."""

    def admit(self, sequences: int, client: str = "") -> None:
        """Raise EngineUnavailableError unless this client may queue so many more sequences now."""

    async def describe(self, arrived_at: float) -> EngineInfo:
        """Loads the model if its present files never were. `arrived_at` is seconds since 1970."""

    async def forget(self, keys: frozenset[bytes]) -> None:
        """Removes the pages and snapshots with these keys from memory and disk. It loads no model."""

    def generate(
        self, request: Request, arrived_at: float, on_prefill: OnPrefill = ...
    ) -> AsyncGenerator[Output, None]:
        """Yield outputs up to the one with a finish reason. Closing the generator cancels the request.

        `on_prefill` is told how much of a long prompt has been read, after each chunk. Raises
        EngineUnavailableError or RequestFailedError.
        """
