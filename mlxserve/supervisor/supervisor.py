"""Keeps one model's engine running, for good or while it is wanted, and streams each request's outputs."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, UserError
from mlxserve.core.request import Output, Request
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo, EngineStats
from mlxserve.supervisor.client import State
from mlxserve.supervisor.demand import Demand
from mlxserve.supervisor.process import EngineProcess

logger = logging.getLogger(__name__)

_CHECK_EVERY_SECONDS = 0.5


@dataclass(frozen=True)
class Patience:
    """Silence counts only while the engine loads or has work: it reports after every step."""

    unhealthy_seconds: float = 60
    dead_seconds: float = 300
    max_open_sequences: int = 4096
    idle_seconds: float = math.inf
    """How long a model that loads on demand stays without a request."""


class Supervisor:
    """An unloadable model is loaded on demand. `prefix` tells its messages from those of other models."""

    def __init__(self, settings: EngineSettings, patience: Patience | None = None, prefix: str = "") -> None:
        self.info: EngineInfo | None = None
        self.on_demand = settings.sharing.unloadable
        self.state: State = "unloaded" if self.on_demand else "loading"
        self.prefix = prefix
        self._settings = settings
        self._patience = patience or Patience()
        self._stats = EngineStats()
        self._process: EngineProcess | None = None
        self._outage = None if self.on_demand else "The model is still loading."
        self._heard_at = time.monotonic()
        self._demand = Demand()

    @property
    def stats(self) -> EngineStats:
        return self._stats if self.state == "ready" else EngineStats(waiting=len(self._demand))

    async def run(self, on_progress: Callable[[wire.Progress], None], on_ready: Callable[[], None]) -> None:
        """Until cancelled. A dead engine is replaced; a pinned one that cannot start raises UserError."""
        try:
            while True:
                if self.on_demand:
                    await self._demand.wait()
                try:
                    await self._run_engine(on_progress, on_ready)
                except UserError as error:
                    if not self.on_demand:
                        raise UserError(f"{self.prefix}{error}") from None
                    self._log(logging.ERROR, str(error))
                    self.state = "failed"
                    self._demand.fail_all(f"{self._settings.sharing.name} could not be loaded. {error}")
        finally:
            self._outage = "The server is shutting down."
            self._demand.fail_all(self._outage)

    def problem(self) -> str | None:
        if self.state == "ready" and (silent := self._silent_seconds()) > self._patience.unhealthy_seconds:
            return f"The engine has completed no step for {silent:.0f} s."
        return self._outage

    def admit(self, sequences: int) -> None:
        if self._outage:
            raise EngineUnavailableError(self._outage)
        if len(self._demand) + sequences > self._patience.max_open_sequences:
            raise EngineUnavailableError(
                f"The queue is full, with {len(self._demand)} sequences. Try again shortly."
            )

    async def describe(self, arrived_at: float) -> EngineInfo:
        self.admit(1)
        while self.info is None:
            with self._demand.open(None, arrived_at) as ticket:
                await ticket.next()
        return self.info

    async def generate(self, request: Request, arrived_at: float) -> AsyncGenerator[Output, None]:
        self.admit(1)
        if self.state == "ready" and not self._demand:
            self._heard_at = time.monotonic()
        with self._demand.open(request, arrived_at) as ticket:
            self._send(wire.Add(ticket.id, request, arrived_at))
            try:
                while output := await ticket.next():
                    yield output
                    if output.finish_reason:
                        return
            finally:
                if ticket in self._demand:
                    self._send(wire.Cancel(ticket.id))

    def _send(self, message: wire.Add | wire.Cancel) -> None:
        """An engine that is not ready yet gets the open requests when it is."""
        if self.state == "ready" and self._process:
            self._process.send(message)

    async def _run_engine(
        self, on_progress: Callable[[wire.Progress], None], on_ready: Callable[[], None]
    ) -> None:
        """One process, from its start to its end. Raises UserError if it cannot load."""
        self.state, self._stats, self._heard_at = "loading", EngineStats(), time.monotonic()
        sharing = replace(self._settings.sharing, needed_since=self._demand.oldest_arrival)
        self._process = process = await EngineProcess.spawn(replace(self._settings, sharing=sharing))
        reading = asyncio.create_task(self._read(process, on_progress, on_ready))
        try:
            if cause := await self._watch(process, reading):
                self._mourn(cause, process.last_output)
        finally:
            reading.cancel()
            await process.close()

    async def _watch(self, process: EngineProcess, reading: asyncio.Task[None]) -> str | None:
        """Why the engine died or stalled, or None if it was unloaded on purpose."""
        while not (await asyncio.wait([reading], timeout=_CHECK_EVERY_SECONDS))[0]:
            if self._silent_seconds() > self._patience.dead_seconds:
                return f"it made no progress for {self._patience.dead_seconds:.0f} s"
            if self.state == "ready" and self._demand.idle_seconds > self._patience.idle_seconds:
                self._note_unloaded(f"after {self._patience.idle_seconds:g} s without a request")
                return None
        reading.result()
        return None if self.state == "unloaded" else await process.explain_exit()

    async def _read(
        self,
        process: EngineProcess,
        on_progress: Callable[[wire.Progress], None],
        on_ready: Callable[[], None],
    ) -> None:
        async for message in process.messages():
            self._heard_at = time.monotonic()
            match message:
                case wire.Report():
                    self._stats = message.stats
                    self._demand.deliver(message.events)
                case wire.Progress():
                    on_progress(replace(message, label=self.prefix + message.label))
                case wire.Log():
                    self._log(message.level, message.text)
                case wire.Fatal():
                    raise UserError(message.message)
                case wire.Unloading():
                    self._note_unloaded("to make room for another model")
                    return
                case EngineInfo():
                    self.info, self.state, self._outage = message, "ready", None
                    for work in self._demand.hand_over():
                        process.send(work)
                    on_ready()

    def _note_unloaded(self, reason: str) -> None:
        self.state = "unloaded"
        self._log(logging.INFO, f"Unloaded {reason}.")

    def _mourn(self, cause: str, last_output: str) -> None:
        if self.state == "loading":
            self._log(logging.DEBUG, f"The engine's last output:\n{last_output}")
            raise UserError(
                f"The engine failed to start: {cause}. If memory is short, try --quantize 4 or a "
                "smaller model; MLXSERVE_DEBUG=1 shows the details."
            )
        remedy = "The next request loads it again" if self.on_demand else "Restarting it"
        self._log(logging.ERROR, f"The engine stopped: {cause}. {remedy}.\n{last_output}")
        reason = f"The engine stopped ({cause}) and is restarting. Try again shortly."
        self._demand.fail_all(reason)
        self.state, self._outage = ("failed", None) if self.on_demand else ("loading", reason)

    def _silent_seconds(self) -> float:
        return time.monotonic() - self._heard_at if self._demand or self.state == "loading" else 0

    def _log(self, level: int, text: str) -> None:
        logger.log(level, "%s%s", self.prefix, text)
