"""The engines' supervisors and the HTTP server, on a thread of their own: the main one is the terminal's."""

import asyncio
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

import uvicorn

from mlxserve import system
from mlxserve.cli.quiet_server import QuietServer
from mlxserve.cli.summary import log_activity
from mlxserve.core.ledger import Snapshot
from mlxserve.core.shutdown import exit_grace_seconds
from mlxserve.core.wire import Progress
from mlxserve.server.access import Access
from mlxserve.server.app import create_app
from mlxserve.server.connection import Connection
from mlxserve.server.model import ServedModel
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults

_SHUTDOWN_SECONDS = 3
# Longer than clients keep idle connections, so that they never reuse one that we are closing.
_KEEP_ALIVE_SECONDS = 120


class ServerThread:
    def __init__(
        self,
        models: Mapping[str, tuple[Supervisor, Callable[[], TextCodec], RequestDefaults]],
        memory: Callable[[], Snapshot],
        listener: socket.socket,
        access: Access,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._supervisors = [supervisor for supervisor, *_ in models.values()]
        self._models = [ServedModel(name, *parts) for name, parts in models.items()]
        self._memory = memory
        self._listener = listener
        self._access = access
        self._on_progress = on_progress
        self._server: QuietServer | None = None
        self._ready: Future[None] = Future()
        self._draining: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._ended: Future[None] = Future()
        threading.Thread(target=self._run, name="server", daemon=True).start()

    def wait_until_ready(self) -> None:
        wait([self._ready, self._ended], return_when=FIRST_COMPLETED)
        if self._ended.done():
            self._ended.result()

    def wait_for_failure(self) -> None:
        self._ended.result()

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits until the open ones have ended or the time is up."""
        self._draining.set_result(None)
        wait([self._ended], timeout=seconds)

    def stop(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)
        # Engines unwire their weights before they exit, and together they hold no more than the machine has.
        wait([self._ended], timeout=4 * _SHUTDOWN_SECONDS + exit_grace_seconds(system.total_memory_bytes()))

    def _run(self) -> None:
        try:
            asyncio.run(self._main())
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _main(self) -> None:
        loaded = asyncio.Event()
        engines = asyncio.create_task(self._run_engines(loaded))
        http = asyncio.create_task(self._serve_http(loaded))
        activity = [asyncio.create_task(log_activity(each, each.prefix)) for each in self._supervisors]
        stops = [asyncio.shield(asyncio.wrap_future(self._stop)), asyncio.create_task(self._drained())]
        done, _ = await asyncio.wait([engines, http, *activity, *stops], return_when=asyncio.FIRST_COMPLETED)
        # The engines go first: that ends every open request with an error, so the server can close.
        engines.cancel()
        await asyncio.wait([engines])
        if self._server is not None:
            self._server.stop()
            await asyncio.wait([http])
        for task in done:
            task.result()

    async def _drained(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._draining))
        await asyncio.gather(*(supervisor.drain() for supervisor in self._supervisors))

    async def _run_engines(self, loaded: asyncio.Event) -> None:
        """Pinned models load one after another, so that each knows what those before it left."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for supervisor in sorted(self._supervisors, key=lambda each: each.on_demand):
                    ready = asyncio.Event()
                    tasks.create_task(supervisor.run(self._on_progress, ready.set))
                    if not supervisor.on_demand:
                        await ready.wait()
                loaded.set()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _serve_http(self, loaded: asyncio.Event) -> None:
        for model, supervisor in zip(self._models, self._supervisors, strict=True):
            if not supervisor.on_demand:
                await asyncio.to_thread(model.codec)
        config = uvicorn.Config(
            create_app(self._models, self._memory, self._access),
            http=Connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = QuietServer(config)
        announcing = asyncio.create_task(self._announce(loaded))
        await self._server.serve([self._listener])
        announcing.cancel()

    async def _announce(self, loaded: asyncio.Event) -> None:
        await loaded.wait()
        self._ready.set_result(None)
