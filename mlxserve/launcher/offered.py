"""Runs the supervisors of the models that a server offers, and changes that set while it runs."""

import asyncio
import functools
import logging
import math
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any

from mlxserve.core.wire import Progress
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.model_library import LibraryScan, ModelLibrary
from mlxserve.launcher.models import PreparedModel
from mlxserve.launcher.pull import pull_in_child
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.summary import log_activity
from mlxserve.server.registry import ModelRegistry
from mlxserve.supervisor.supervisor import Neighbours, Supervisor

logger = logging.getLogger(__name__)

# After this long, requests go on with what is known, since a network drive may never answer.
_SCAN_SECONDS = 30
_RETIRE_CHECK_SECONDS = 0.1


class OfferedModels:
    """Keeps a `ModelRegistry` in step with the config and the disk. Use it from the event loop only."""

    def __init__(
        self,
        named: Sequence[PreparedModel],
        flags: ServerFlags,
        share: FrontShare,
        on_progress: Callable[[Progress], None],
        absent: Mapping[str, str],
    ) -> None:
        self.named, self._flags, self._on_progress = named, flags, on_progress
        self._new_library = functools.partial(ModelLibrary, share)
        self._library = self._new_library()
        self.registry = ModelRegistry([each.model for each in named])
        self.registry.library = self if flags.library else None
        self._absent = absent
        """Why each model of the config that is not among the named ones cannot run."""
        self.after_retiring: Callable[[], None] = lambda: None
        self._found = LibraryScan([], {})
        self._offered: list[PreparedModel] = []
        self._running: dict[Supervisor, list[asyncio.Task[None]]] = {}
        self._tasks, self._neighbours = asyncio.TaskGroup(), Neighbours()
        self._is_open = False
        """Whether models may join, which they may once the pinned ones have loaded."""
        self._scanning: asyncio.Task[None] | None = None
        self._scan_began_at = -math.inf
        self._pulling = asyncio.Lock()

    @property
    def allows_pull(self) -> bool:
        return self._flags.allow_pull

    async def run(self, loaded: asyncio.Event, neighbours: Neighbours) -> None:
        """Pinned models load one after another, so that each knows what those before it left."""
        self._neighbours = neighbours
        try:
            async with self._tasks:
                self._set_siblings(self.named)
                for each in sorted(self.named, key=lambda each: each.supervisor.on_demand):
                    ready = asyncio.Event()
                    self._start(each.supervisor, ready.set)
                    if not each.supervisor.on_demand:
                        await ready.wait()
                self._is_open = True
                self._publish()
                loaded.set()
                await self.registry.refresh()
                await asyncio.Future()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._is_open = False

    async def drain(self) -> None:
        self._is_open = False
        await asyncio.gather(*(supervisor.drain() for supervisor in self._running))

    async def reconfigure(
        self, named: Sequence[PreparedModel], flags: ServerFlags, absent: Mapping[str, str]
    ) -> None:
        if not flags.library:  # its supervisors end, so they cannot serve if it comes back
            self._library, self._found = self._new_library(), LibraryScan([], {})
        self.named, self._flags, self._absent = named, flags, absent
        self.registry.library = self if flags.library else None
        self._publish()
        await self.registry.refresh()

    async def rescan(self, max_age_seconds: float) -> None:
        """Only a scan that began since then counts, or a model that has just come could be missed."""
        clock = asyncio.get_running_loop().time
        since = clock() - max_age_seconds
        while self._is_open:
            if self._scanning is None:
                if self._scan_began_at >= since:
                    return
                self._scan_began_at, self._scanning = clock(), self._spawn(self._scan())
            seconds = max(self._scan_began_at + _SCAN_SECONDS - clock(), 0)
            if not (await asyncio.wait([self._scanning], timeout=seconds))[0]:
                return

    async def pull(self, name: str) -> AsyncGenerator[Progress, None]:
        async with self._pulling, aclosing(pull_in_child(name)) as steps:
            async for step in steps:
                yield step

    async def _scan(self) -> None:
        taken, found = [name for each in self.named for name in each.model.names], Future[LibraryScan]()

        def work() -> None:
            try:
                found.set_result(self._library.scan(self._flags, taken))
            except Exception:
                logger.exception("The library could not be read, and stays as it was.")
                found.set_result(self._found)

        # A daemon, so that a disk that does not answer cannot keep the server from stopping.
        found.set_running_or_notify_cancel()
        threading.Thread(target=work, name="library", daemon=True).start()
        counted, self._found = len(self._found.models), await asyncio.wrap_future(found)
        self._scanning = None
        if len(self._found.models) != counted:
            logger.info("Models in the library: %d.", len(self._found.models))
        self._publish()

    def _publish(self) -> None:
        if not self._is_open:
            return
        found = self._found if self._flags.library else LibraryScan([], {})
        taken = {name for each in self.named for name in each.model.names}
        before, self._offered = (
            self._offered,
            [*self.named, *(e for e in found.models if e.entry.name not in taken)],
        )
        if self._offered != before:
            self._set_siblings(self._offered)
        for each in self._offered:
            if each.supervisor not in self._running:
                self._start(each.supervisor, lambda: None)
        self.registry.replace([each.model for each in self._offered], {**found.problems, **self._absent})
        for each in set(before).difference(self._offered):
            each.model.is_retired = True
            self._spawn(self._retire(each))

    def _set_siblings(self, models: Sequence[PreparedModel]) -> None:
        pinned = [each for each in models if not each.supervisor.on_demand]
        for each in models:
            each.supervisor.set_pinned_siblings(
                tuple(other.settings for other in pinned if other is not each)
            )

    def _start(self, supervisor: Supervisor, on_ready: Callable[[], None]) -> None:
        self._running[supervisor] = [
            self._spawn(supervisor.run(self._on_progress, on_ready, self._neighbours)),
            self._spawn(log_activity(supervisor, supervisor.prefix)),
        ]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(work)

    async def _retire(self, retired: PreparedModel) -> None:
        """End a model's engine once its requests have finished, unless its successor has taken it over."""
        supervisor = retired.supervisor
        while retired.model.open_requests or (supervisor.has_requests and not self._is_offered(supervisor)):
            await asyncio.sleep(_RETIRE_CHECK_SECONDS)
        self.after_retiring()
        if not self._is_offered(supervisor):
            for task in self._running.pop(supervisor, ()):
                task.cancel()

    def _is_offered(self, supervisor: Supervisor) -> bool:
        return any(each.supervisor is supervisor for each in self._offered)
