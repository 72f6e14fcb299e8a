"""The engine's supervisor and the HTTP server, on a thread of their own: the main one is the terminal's."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

import uvicorn

from mlxserve.cli.summary import log_activity
from mlxserve.core.status import EngineInfo
from mlxserve.core.wire import Progress
from mlxserve.server.app import create_app
from mlxserve.server.model import ServedModel
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.text.codec import TextCodec

_SHUTDOWN_SECONDS = 3
# Longer than clients keep idle connections, so that they never reuse one that we are closing.
_KEEP_ALIVE_SECONDS = 120


class Service:
    def __init__(
        self,
        name: str,
        supervisor: Supervisor,
        make_codec: Callable[[], TextCodec],
        listener: socket.socket,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._name = name
        self._supervisor = supervisor
        self._make_codec = make_codec
        self._listener = listener
        self._on_progress = on_progress
        self._server: uvicorn.Server | None = None
        self._ready: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._ended: Future[None] = Future()
        threading.Thread(target=self._run, name="server", daemon=True).start()

    def wait_until_ready(self) -> EngineInfo:
        wait([self._ready, self._ended], return_when=FIRST_COMPLETED)
        if self._ended.done():
            self._ended.result()
        assert self._supervisor.info is not None
        return self._supervisor.info

    def wait_for_failure(self) -> None:
        self._ended.result()

    def stop(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)
        wait([self._ended], timeout=3 * _SHUTDOWN_SECONDS)

    def _run(self) -> None:
        try:
            asyncio.run(self._main())
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _main(self) -> None:
        loaded = asyncio.Event()
        engine = asyncio.create_task(self._supervisor.run(self._on_progress, loaded.set))
        http = asyncio.create_task(self._serve_http(loaded))
        activity = asyncio.create_task(log_activity(self._supervisor))
        stop = asyncio.wrap_future(self._stop)
        done, _ = await asyncio.wait([engine, http, activity, stop], return_when=asyncio.FIRST_COMPLETED)
        # The engine goes first: that ends every open request with an error, so the server can close.
        engine.cancel()
        await asyncio.wait([engine])
        if self._server is not None:
            self._server.should_exit = True
            await asyncio.wait([http])
        for task in done:
            task.result()

    async def _serve_http(self, loaded: asyncio.Event) -> None:
        codec = await asyncio.to_thread(self._make_codec)
        config = uvicorn.Config(
            create_app(ServedModel(self._name, self._supervisor, codec)),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        announcing = asyncio.create_task(self._announce(loaded))
        await self._server.serve([self._listener])
        announcing.cancel()

    async def _announce(self, loaded: asyncio.Event) -> None:
        await loaded.wait()
        self._ready.set_result(None)
