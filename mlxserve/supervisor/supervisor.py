"""Keeps one engine running, and turns its reports into a stream of outputs per request."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

import psutil

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo, EngineStats
from mlxserve.supervisor.process import EngineProcess

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Patience:
    """Silence counts only while the engine loads or has work: it reports after every step."""

    unhealthy_seconds: float = 60
    dead_seconds: float = 300
    max_open_sequences: int = 4096


class Supervisor:
    def __init__(self, settings: EngineSettings, patience: Patience | None = None) -> None:
        self.info: EngineInfo | None = None
        self.stats = EngineStats()
        self._settings = settings
        self._patience = patience or Patience()
        self._process: EngineProcess | None = None
        self._outage: str | None = "The model is still loading."
        self._heard_at = time.monotonic()
        self._ids = itertools.count()
        self._queues: dict[int, asyncio.Queue[Output | Exception]] = {}

    async def run(self, on_progress: Callable[[wire.Progress], None], on_ready: Callable[[], None]) -> None:
        """Until cancelled. An engine that dies is replaced; one that cannot start raises UserError."""
        try:
            while True:
                self._process = process = await EngineProcess.spawn(self._settings)
                try:
                    cause = await self._follow(process, on_progress, on_ready)
                finally:
                    await process.close()
                if self._outage:
                    logger.debug("The engine's last output:\n%s", process.last_output)
                    raise UserError(
                        f"The engine failed to start: {cause}. If memory is short, try --quantize 4 or a "
                        "smaller model; MLXSERVE_DEBUG=1 shows the details."
                    )
                logger.error("The engine stopped: %s. Restarting it.\n%s", cause, process.last_output)
                self._fail_all(f"The engine stopped ({cause}) and is restarting. Try again shortly.")
        finally:
            self._fail_all("The server is shutting down.")

    def problem(self) -> str | None:
        if self._outage is None and (silent := self._silent_seconds()) > self._patience.unhealthy_seconds:
            return f"The engine has completed no step for {silent:.0f} s."
        return self._outage

    def admit(self, sequences: int) -> EngineInfo:
        if self._outage or self.info is None:
            raise EngineUnavailableError(self._outage)
        if len(self._queues) + sequences > self._patience.max_open_sequences:
            raise EngineUnavailableError(
                f"The queue is full, with {len(self._queues)} sequences. Try again shortly."
            )
        return self.info

    def memory_used_bytes(self) -> int:
        if self._outage or self.info is None:
            return 0
        pool_bytes = self.stats.kv_allocated_tokens * self.info.kv_bytes_per_token
        resident_bytes = 0
        with contextlib.suppress(psutil.Error):
            resident_bytes = psutil.Process(self.info.pid).memory_info().rss
        # macOS leaves GPU buffers out of a process's resident size.
        engine_bytes = max(resident_bytes, self.info.weights_bytes + pool_bytes)
        return engine_bytes + psutil.Process().memory_info().rss

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        self.admit(1)
        process, request_id = self._process, next(self._ids)
        assert process is not None
        if not self._queues:
            self._heard_at = time.monotonic()
        queue = self._queues[request_id] = asyncio.Queue()
        process.send(wire.Add(request_id, request, time.time()))
        try:
            while True:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                yield item
                if item.finish_reason:
                    return
        finally:
            if self._queues.pop(request_id, None) is not None:
                process.send(wire.Cancel(request_id))

    async def _follow(
        self,
        process: EngineProcess,
        on_progress: Callable[[wire.Progress], None],
        on_ready: Callable[[], None],
    ) -> str:
        """Handle the engine's messages until it dies or stalls, and say which."""
        self._heard_at = time.monotonic()
        reading = asyncio.create_task(self._read(process.messages(), on_progress, on_ready))
        try:
            while not reading.done():
                await asyncio.wait([reading], timeout=self._patience.dead_seconds / 10)
                if self._silent_seconds() > self._patience.dead_seconds:
                    return f"it made no progress for {self._patience.dead_seconds:.0f} s"
            reading.result()
            return await process.explain_exit()
        finally:
            reading.cancel()

    async def _read(
        self,
        messages: AsyncIterator[object],
        on_progress: Callable[[wire.Progress], None],
        on_ready: Callable[[], None],
    ) -> None:
        async for message in messages:
            self._heard_at = time.monotonic()
            match message:
                case wire.Report():
                    self._deliver(message)
                case wire.Progress():
                    on_progress(message)
                case wire.Log():
                    logger.log(message.level, "%s", message.text)
                case wire.Fatal():
                    raise UserError(message.message)
                case EngineInfo():
                    self.info, self._outage = message, None
                    on_ready()

    def _deliver(self, report: wire.Report) -> None:
        self.stats = report.stats
        for request_id, event in report.events:
            if (queue := self._queues.get(request_id)) is None:
                continue
            queue.put_nowait(RequestFailedError(event.message) if isinstance(event, Failure) else event)
            if isinstance(event, Failure) or event.finish_reason:
                del self._queues[request_id]

    def _silent_seconds(self) -> float:
        return time.monotonic() - self._heard_at if self._queues or self._outage else 0

    def _fail_all(self, reason: str) -> None:
        self._outage, self.stats = reason, EngineStats()
        for queue in self._queues.values():
            queue.put_nowait(EngineUnavailableError(reason))
        self._queues.clear()
