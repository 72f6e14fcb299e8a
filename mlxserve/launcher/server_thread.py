"""Runs the engines' supervisors and the HTTP server on a thread, since the main one is the terminal's."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any

import uvicorn
from starlette.applications import Starlette

from mlxserve import system
from mlxserve.core.errors import EngineUnavailableError, UserError
from mlxserve.core.settings import exit_grace_seconds
from mlxserve.core.units import MIB
from mlxserve.core.wire import Progress
from mlxserve.launcher.front_share import FrontShare
from mlxserve.launcher.http_server import AwakeLoop, QuietServer
from mlxserve.launcher.models import PreparedModel
from mlxserve.launcher.offered import OfferedModels
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.server.app import create_app
from mlxserve.server.http.access import Access
from mlxserve.server.http.connection import IDLE_SECONDS, Connection
from mlxserve.server.memory import RequestMemory
from mlxserve.server.tokenizers import Tokenizers
from mlxserve.supervisor.supervisor import Neighbours

_SHUTDOWN_SECONDS = 3
# The most that an engine takes before it has a share: Python, MLX, mlx-lm and a large tokenizer.
_STARTING_ENGINE_BYTES = 256 * MIB


class ServerThread:
    def __init__(
        self,
        models: Sequence[PreparedModel],
        flags: ServerFlags,
        share: FrontShare,
        listener: socket.socket,
        access: Access,
        on_progress: Callable[[Progress], None],
        absent: Mapping[str, str],
    ) -> None:
        self._offered = OfferedModels(models, flags, share, on_progress, absent)
        self._app = create_app(self._offered.registry, share.snapshot, access, RequestMemory(share.room))
        self._listener = listener
        self._loop: asyncio.AbstractEventLoop | None = None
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

    def wait_for_failure(self, *unless: Future[Any]) -> None:
        """Raises the server's error when it ends, unless one of these is done first."""
        wait([self._ended, *unless], return_when=FIRST_COMPLETED)
        if self._ended.done():
            self._ended.result()

    @property
    def has_keys(self) -> bool:
        return bool(self._app.state.access.api_keys)

    @property
    def named_models(self) -> Sequence[PreparedModel]:
        return self._offered.named

    def reconfigure(
        self, models: Sequence[PreparedModel], flags: ServerFlags, absent: Mapping[str, str]
    ) -> None:
        """Switch to these models and keys in one step. Open requests finish as they began.

        Raises UserError, after the switch, if a new pinned model cannot load.
        """

        async def switch() -> None:
            running = {each.supervisor for each in self._offered.named}
            self._app.state.access = replace(self._app.state.access, api_keys=tuple(flags.api_key or ()))
            await self._offered.reconfigure(models, flags, absent)
            try:
                for each in models:
                    if not (each.supervisor.on_demand or each.supervisor in running):
                        await each.supervisor.load(time.time())
            except EngineUnavailableError as error:
                raise UserError(str(error)) from None

        assert self._loop is not None
        self.wait_for_failure(switched := asyncio.run_coroutine_threadsafe(switch(), self._loop))
        if switched.done():
            switched.result()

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
            with asyncio.Runner(loop_factory=AwakeLoop) as runner:
                runner.run(self._main())
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _main(self) -> None:
        app, self._loop = self._app, asyncio.get_running_loop()
        tokenizers: Tokenizers = app.state.tokenizers
        self._offered.after_retiring = tokenizers.sweep_later
        starts = tokenizers.spare_bytes // _STARTING_ENGINE_BYTES
        neighbours = Neighbours(asyncio.Semaphore(max(starts, 1)), tokenizers.make_room)
        loaded = asyncio.Event()
        engines = asyncio.create_task(self._offered.run(loaded, neighbours))
        http = asyncio.create_task(self._serve_http(app, loaded))
        stops = [asyncio.shield(asyncio.wrap_future(self._stop)), asyncio.create_task(self._drained())]
        done, _ = await asyncio.wait([engines, http, *stops], return_when=asyncio.FIRST_COMPLETED)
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
        await self._offered.drain()

    async def _serve_http(self, app: Starlette, loaded: asyncio.Event) -> None:
        for model in self._offered.registry:
            if not model.engine.on_demand:
                await app.state.tokenizers.read(model)
        config = uvicorn.Config(
            app,
            http=Connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = QuietServer(config)
        announcing = asyncio.create_task(self._announce(loaded))
        await self._server.serve([self._listener])
        announcing.cancel()

    async def _announce(self, loaded: asyncio.Event) -> None:
        await loaded.wait()
        self._ready.set_result(None)
