"""The engine process: `python -m mlxserve.runtime.process FD`. All MLX work stays on its main thread."""

import contextlib
import gc
import logging
import socket
import sys

from mlxserve.core import wire
from mlxserve.core.engine import Engine
from mlxserve.core.errors import UserError
from mlxserve.core.request import Failure
from mlxserve.core.scheduler import Event
from mlxserve.core.settings import EngineSettings
from mlxserve.core.units import MIB
from mlxserve.runtime.device import detect_device
from mlxserve.runtime.startup import start_engine


class Channel:
    """Raises ConnectionError once the front process is gone, which ends this one."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._decoder = wire.Decoder()

    def send(self, message: wire.FromEngine) -> None:
        self._connection.sendall(wire.encode(message))

    def receive(self, wait: bool) -> list[object]:
        """Every message that has arrived; with `wait`, at least one."""
        messages: list[object] = []
        with contextlib.suppress(BlockingIOError):
            while data := self._connection.recv(
                MIB // 16, 0 if wait and not messages else socket.MSG_DONTWAIT
            ):
                messages += self._decoder.feed(data)
            raise ConnectionResetError
        return messages


class _Forwarder(logging.Handler):
    """The front process decides where logs go, since it may be showing a chat."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(wire.Log(record.levelno, self.format(record)))


def serve(engine: Engine, channel: Channel) -> None:
    events: list[Event] = []
    while True:
        channel.send(wire.Report(events, engine.stats()))
        events = []
        for message in channel.receive(wait=not engine.busy):
            if isinstance(message, wire.Cancel):
                engine.cancel(message.request_id)
            elif isinstance(message, wire.Add):
                try:
                    engine.add(message.request_id, message.request)
                except ValueError as error:
                    events.append((message.request_id, Failure(str(error))))
        events += engine.advance()


def run(channel: Channel) -> None:
    (order,) = channel.receive(wait=True)
    device = detect_device()
    if not isinstance(order, EngineSettings):
        channel.send(device.info)
        return
    engine, info = start_engine(order, device, channel.send)
    # What start-up made lives for ever; without this, each full collection would walk it between steps.
    gc.collect()
    gc.freeze()
    channel.send(info)
    serve(engine, channel)


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_Forwarder(channel)])
    with contextlib.suppress(ConnectionError):
        try:
            run(channel)
        except UserError as error:
            channel.send(wire.Fatal(str(error)))


if __name__ == "__main__":
    main()
