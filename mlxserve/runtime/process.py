"""Runs the engine process: `python -m mlxserve.runtime.process FD`. All MLX work is on its main thread."""

import contextlib
import gc
import logging
import os
import select
import socket
import sys
import tempfile
from typing import IO

from mlxserve.core import wire
from mlxserve.core.errors import UserError
from mlxserve.core.memory.elastic import ElasticEngine
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo
from mlxserve.core.step import Step
from mlxserve.core.units import KIB, MIB
from mlxserve.runtime.device import detect_device, unwire_at_exit
from mlxserve.runtime.intake import Intake
from mlxserve.runtime.startup import start_engine

_READ_BYTES = 64 * KIB
_MOST_UNSENT_BYTES = MIB
_FLUSH_SECONDS = 5

_HANDOVER_SECONDS = 1.0


class Channel:
    """The engine's socket to the front process. It raises ConnectionError once that process is gone.

    Sending never blocks. Behind a suspended front, an engine that stood still would hold its memory
    against every other; this one finishes its requests. What piles up beyond a small buffer waits in a
    temporary file, which has no name and is gone once it has been sent.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._frames = wire.FrameReader()
        self._unsent = bytearray()
        self._overflow: IO[bytes] | None = None
        self._overflow_start = self._overflow_end = 0

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, message: wire.FromEngine) -> None:
        data = wire.encode(message)
        is_full = self._overflow is not None or len(self._unsent) >= _MOST_UNSENT_BYTES
        if not (is_full and self._set_aside(data)):
            # Without a disk, memory is the lesser harm, since a lost message would corrupt a reply.
            while self._overflow:
                self._take_back()
            self._unsent += data
        self._push()

    def receive(self, timeout_seconds: float | None) -> list[object]:
        """Return every message that has arrived. Wait this long for a first, or with None, for ever."""
        messages: list[object] = []
        while True:
            writers = [self._connection] if self._unsent else []
            readable, writable, _ = select.select(
                [self._connection], writers, [], 0 if messages else timeout_seconds
            )
            if writable:
                self._push()
            if readable:
                if not (data := self._connection.recv(_READ_BYTES)):
                    raise ConnectionResetError
                messages += self._frames.feed(data)
            elif not writable:
                return messages

    def close(self) -> None:
        self._connection.settimeout(_FLUSH_SECONDS)
        with self._connection, contextlib.suppress(OSError):
            self._connection.sendall(self._unsent)
            while self._overflow:
                self._unsent.clear()
                self._take_back()
                self._connection.sendall(self._unsent)

    def _push(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self._connection.send(self._unsent)]
        if self._overflow and not self._unsent:
            self._take_back()

    def _set_aside(self, data: bytes) -> bool:
        try:
            self._overflow = self._overflow or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            is_written = os.pwrite(self._overflow.fileno(), data, self._overflow_end) == len(data)
        except OSError:
            return False
        self._overflow_end += len(data) * is_written
        return is_written

    def _take_back(self) -> None:
        assert self._overflow is not None
        size_bytes = min(self._overflow_end - self._overflow_start, _MOST_UNSENT_BYTES)
        self._unsent += os.pread(self._overflow.fileno(), size_bytes, self._overflow_start)
        self._overflow_start += size_bytes
        if self._overflow_start == self._overflow_end:
            self._overflow.close()
            self._overflow, self._overflow_start, self._overflow_end = None, 0, 0


class _Forwarder(logging.Handler):
    """Sends log lines to the front process, which decides where they go, since it may show a chat."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(wire.Log(record.levelno, self.format(record)))


def serve(engine: ElasticEngine, intake: Intake, channel: Channel) -> None:
    reported, stepping = None, frozenset[int]()

    def announce(steps: list[Step]) -> None:
        nonlocal stepping
        if (ids := frozenset(chunk.sequence_id for step in steps for chunk in step.chunks)) != stepping:
            channel.send(wire.Stepping(stepping := ids))

    engine.watch(announce)
    # A model loaded for a request must not take itself for idle before that request is handed over.
    timeout_seconds = _HANDOVER_SECONDS
    while not engine.must_unload:
        messages = channel.receive(timeout_seconds)
        events = intake.advance(messages)
        # While it only waits it reports too, or the supervisor would take it for stalled.
        is_awaited = (engine.busy or intake.busy) and not channel.is_backed_up
        if (stats := intake.stats()) != reported or events or messages or is_awaited:
            channel.send(wire.Report(events, reported := stats, engine.prefilled()))
        timeout_seconds = intake.pause_seconds
    channel.send(wire.Unloading())


def run(channel: Channel) -> None:
    (settings,) = channel.receive(None)
    device = detect_device(lambda size_bytes: channel.send(wire.Wiring(size_bytes)))
    if not isinstance(settings, EngineSettings):
        channel.send(device.info)
        return
    unwire_at_exit(device)
    if settings.ranks is None:
        _run_engine(channel, *start_engine(settings, device, channel.send))
        return
    from mlxserve.runtime.ranks.group import RankGroup  # it brings pydantic; one rank needs none

    with RankGroup(settings.ranks, settings, device.info, channel.send) as group:
        _run_engine(channel, *start_engine(settings, device, channel.send, group))


def _run_engine(channel: Channel, engine: ElasticEngine, info: EngineInfo, intake: Intake) -> None:
    intake.prepare()
    # What start-up made lives for ever; without this, each full collection would walk it between steps.
    gc.collect()
    gc.freeze()
    channel.send(info)
    with contextlib.closing(intake), contextlib.suppress(ConnectionError):
        serve(engine, intake, channel)
    # Not after a fault, when pages may hold what a failed step left in them.
    engine.close()


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_Forwarder(channel)])
    with contextlib.closing(channel), contextlib.suppress(ConnectionError):
        try:
            run(channel)
        except UserError as error:
            channel.send(wire.Fatal(str(error)))


if __name__ == "__main__":
    main()
