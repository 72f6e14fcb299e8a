"""The engine process: `python -m mlxserve.runtime.process FD`. All MLX work stays on its main thread."""

import contextlib
import gc
import logging
import socket
import sys

from mlxserve.core import wire
from mlxserve.core.elastic import ElasticEngine
from mlxserve.core.errors import UserError
from mlxserve.core.request import Failure
from mlxserve.core.scheduler import Event
from mlxserve.core.settings import EngineSettings
from mlxserve.runtime.channel import Channel
from mlxserve.runtime.device import detect_device
from mlxserve.runtime.startup import start_engine

_HANDOVER_SECONDS = 1.0


class _Forwarder(logging.Handler):
    """The front process decides where logs go, since it may be showing a chat."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(wire.Log(record.levelno, self.format(record)))


def serve(engine: ElasticEngine, channel: Channel) -> None:
    reported = None
    # A model loaded for a request must not take itself for idle before that request is handed over.
    timeout_seconds = _HANDOVER_SECONDS
    while not engine.must_unload:
        events: list[Event] = []
        for message in channel.receive(timeout_seconds):
            if isinstance(message, wire.Cancel):
                engine.cancel(message.request_id)
            elif isinstance(message, wire.Add):
                try:
                    engine.add(message.request_id, message.request, message.arrived_at)
                except ValueError as error:
                    events.append((message.request_id, Failure(str(error))))
        events += engine.advance()
        # While it waits for memory it reports too, or the supervisor would take it for stalled.
        if (stats := engine.stats()) != reported or events or (engine.busy and not channel.is_backed_up):
            channel.send(wire.Report(events, reported := stats))
        timeout_seconds = engine.pause_seconds
    channel.send(wire.Unloading())


def run(channel: Channel) -> None:
    (order,) = channel.receive(None)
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
    with contextlib.closing(channel), contextlib.suppress(ConnectionError):
        try:
            run(channel)
        except UserError as error:
            channel.send(wire.Fatal(str(error)))


if __name__ == "__main__":
    main()
