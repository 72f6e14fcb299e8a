"""One engine process and the socket to it."""

import asyncio
import contextlib
import logging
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

logger = logging.getLogger(__name__)

_READ_BYTES = 256 * KIB
_EXIT_SECONDS = 2
_DESCRIBE_SECONDS = 120
# OpenBLAS's idle threads spin, and would take the cores from our kernels.
# On an M5, MLX would multiply float32 matrices as TF32, which has the precision of float16.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MLX_ENABLE_TF32": "0"}


class EngineProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._last_output: deque[str] = deque(maxlen=40)
        self._output_task = asyncio.create_task(self._keep_output())

    @classmethod
    async def spawn(cls, order: wire.ToEngine) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working folder off the import path. Its own session keeps Ctrl-C from it.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "mlxserve.runtime.process", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env=_ENVIRONMENT | dict(os.environ),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        engine = cls(process, *await asyncio.open_unix_connection(sock=ours))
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

    async def explain_exit(self) -> str:
        """Why the messages ended, in one line."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._output_task), _EXIT_SECONDS)
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "it was killed, most likely for lack of memory"
        if status is not None and status < 0:
            return f"it was ended by the signal '{signal.strsignal(-status)}'"
        return self._last_output[-1].rstrip(".") if self._last_output else f"it exited with status {status}"

    @property
    def last_output(self) -> str:
        return "\n".join(self._last_output)

    async def close(self) -> None:
        """The engine holds nothing that needs saving, so it is simply killed, with any child of its own."""
        self._writer.transport.abort()
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        self._output_task.cancel()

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
        cause = await engine.explain_exit()
    except TimeoutError:
        cause = "it did not answer"
    finally:
        await engine.close()
    raise UserError(f"MLX could not open this machine's device: {cause}. Reinstall mlxserve, and try again.")
