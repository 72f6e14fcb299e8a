"""One engine process and the socket to it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator
from typing import Self

from mlxserve.core import wire
from mlxserve.core.errors import UserError
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import KIB
from mlxserve.supervisor.death import Death, MemoryWitness, diagnose
from mlxserve.supervisor.reaper import start_reaper
from mlxserve.supervisor.silence import Activity, activity_of

_READ_BYTES = 256 * KIB
_EXIT_SECONDS = 2
_LAST_WRITES_SECONDS = 5
_DESCRIBE_SECONDS = 120
# OpenBLAS's idle threads spin, and would take the cores from our kernels.
# On an M5, MLX would multiply float32 matrices as TF32, which has the precision of float16.
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MLX_ENABLE_TF32": "0"}


class EngineProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reaper: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reaper = reaper
        self._reader = reader
        self._writer = writer
        self._memory = MemoryWitness()
        self._last_output: deque[str] = deque(maxlen=40)
        self._output_task = asyncio.create_task(self._keep_output())

    @classmethod
    async def spawn(cls, order: wire.ToEngine) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working folder off the import path. Its own group keeps Ctrl-C from it.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "mlxserve.runtime.process", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env=ENVIRONMENT | dict(os.environ),
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        engine = cls(process, await start_reaper(process.pid), *await asyncio.open_unix_connection(sock=ours))
        engine.send(order)
        return engine

    def send(self, message: wire.ToEngine) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def messages(self) -> AsyncIterator[object]:
        """Ends when the process does."""
        decoder = wire.Decoder()
        with contextlib.suppress(ConnectionError):
            while data := await self._reader.read(_READ_BYTES):
                for message in decoder.feed(data):
                    yield message

    async def explain_exit(self) -> Death:
        """Why the messages ended."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._output_task), _EXIT_SECONDS)
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        last_line = self._last_output[-1] if self._last_output else ""
        return diagnose(self._process.returncode, last_line, self._memory.ran_short())

    @property
    def last_output(self) -> str:
        return "\n".join(self._last_output)

    def observe(self) -> Activity:
        self._memory.look()
        return activity_of(self._process.pid)

    async def close(self, gently: bool = False) -> None:
        """Ends it and its children. Closing the socket `gently` lets it finish writing its disk cache."""
        self._writer.transport.abort()
        try:
            if gently:
                await self._wait(_LAST_WRITES_SECONDS)
        finally:
            # Children may outlive it, and its number is not reused while they keep the group.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                self._reaper.kill()
            await self._wait(_EXIT_SECONDS)
            await self._reaper.wait()
            self._output_task.cancel()

    async def _wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds)

    async def _keep_output(self) -> None:
        assert self._process.stdout is not None
        while True:
            try:
                line = await self._process.stdout.readline()
            except ValueError:  # longer than the stream's limit, and now dropped
                continue
            if not line:
                return
            if text := line.decode(errors="replace").rstrip():
                self._last_output.append(text)


async def describe_device() -> DeviceInfo:
    """Asked of a short-lived engine process, because this one never imports MLX."""
    engine = await EngineProcess.spawn(wire.DescribeDevice())
    try:
        async with asyncio.timeout(_DESCRIBE_SECONDS):
            async for message in engine.messages():
                if isinstance(message, DeviceInfo):
                    return message
        cause = (await engine.explain_exit()).cause
    except TimeoutError:
        cause = "it did not answer"
    finally:
        await engine.close()
    raise UserError(f"MLX could not open this machine's device: {cause}. Reinstall mlxserve, and try again.")
