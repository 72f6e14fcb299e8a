"""Starts and ends an engine process, and exchanges messages with it over a socket."""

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
from mlxserve.core.settings import exit_grace_seconds
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import KIB, MIB
from mlxserve.supervisor.exit_cause import ExitCause, OomDetector, diagnose
from mlxserve.supervisor.reaper import Reaper
from mlxserve.supervisor.watchdog import Activity, activity_of

_READ_BYTES = 256 * KIB
_EXIT_SECONDS = 2
_LAST_WRITES_SECONDS = 5
_DESCRIBE_SECONDS = 120
_EXIT_CHECK_SECONDS = 0.05
# A busy engine reads one buffer a step, and macOS's default of 8 KiB holds under 3,000 tokens.
_SOCKET_BUFFER_BYTES = MIB
ENVIRONMENT = {
    # OpenBLAS's idle threads spin, and would take the cores from our kernels.
    "OPENBLAS_NUM_THREADS": "1",
    # On an M5, MLX would multiply float32 matrices as TF32, which has the precision of float16.
    "MLX_ENABLE_TF32": "0",
    # Recent versions of macOS unwire an idle GPU's memory after a second, unless MLX keeps asking for it.
    "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS": "500",
    # While the display is on, macOS kills GPU work that it cannot interrupt soon enough.
    "AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1",
}


class EngineProcess:
    """One running engine process, with its socket and its latest output."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reaper: Reaper,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reaper = reaper
        self._reader = reader
        self._writer = writer
        self._memory = OomDetector()
        self._wired_bytes = 0
        """The most that it may have wired so far."""
        self._last_output: deque[str] = deque(maxlen=40)
        self._output_task = asyncio.create_task(self._keep_output())

    @classmethod
    async def spawn(cls, order: wire.ToEngine) -> Self:
        """Start an engine. If descriptors, processes or memory are short, clean up and raise OSError."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(ours.close)
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER_BYTES)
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
            undo.callback(process.kill)
            reaper = await Reaper.start(process.pid, exit_grace_seconds(0))
            undo.callback(reaper.take_over)
            engine = cls(process, reaper, *await asyncio.open_unix_connection(sock=ours))
            undo.pop_all()
        engine.send(order)
        return engine

    def send(self, message: wire.ToEngine) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def messages(self) -> AsyncIterator[object]:
        """Yield the engine's messages until the process ends."""
        frames = wire.FrameReader()
        with contextlib.suppress(ConnectionError):
            while data := await self._reader.read(_READ_BYTES):
                for message in frames.feed(data):
                    if isinstance(message, wire.Wiring):
                        self._wired_bytes = max(self._wired_bytes, message.size_bytes)
                        self._reaper.extend_grace(exit_grace_seconds(self._wired_bytes))
                    yield message

    async def explain_exit(self) -> ExitCause:
        """Return why the messages ended."""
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
        """Ends the engine and its children, with time to unwire their memory.

        Closing the socket `gently` first lets it finish writing its disk cache.
        """
        self._writer.transport.abort()
        try:
            if gently:
                await self._wait(_LAST_WRITES_SECONDS)
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
            clock = asyncio.get_running_loop().time
            deadline = clock() + exit_grace_seconds(self._wired_bytes)
            # Ranks on this machine are in its group, and unwire too.
            while self._wired_bytes and self._signal(0) and clock() < deadline:
                await asyncio.sleep(_EXIT_CHECK_SECONDS)
        except asyncio.CancelledError:
            self._reaper.take_over()
            raise
        finally:
            self._output_task.cancel()
        self._signal(signal.SIGKILL)
        await self._reaper.dismiss()
        await self._wait(_EXIT_SECONDS)

    def _signal(self, number: int) -> bool:
        """Signals the engine's process group, and returns whether anything is left in it."""
        # Children may outlive the engine, and its number is not reused while they keep the group.
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
            return False
        return True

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
    """Ask a short-lived engine process for the device, because this process never imports MLX."""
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
