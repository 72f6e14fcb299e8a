"""The engine process: `python -m mlxserve.runtime.process FD`. All MLX work stays on its main thread."""

import contextlib
import gc
import logging
import socket
import sys

from mlxserve.core import wire
from mlxserve.core.elastic import ElasticEngine
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import EngineInfo
from mlxserve.core.step import Step
from mlxserve.runtime.channel import Channel
from mlxserve.runtime.device import detect_device
from mlxserve.runtime.intake import Intake
from mlxserve.runtime.startup import start_engine
from mlxserve.runtime.unwiring import unwire_at_exit

_HANDOVER_SECONDS = 1.0


class _Forwarder(logging.Handler):
    """The front process decides where logs go, since it may be showing a chat."""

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
            channel.send(wire.Report(events, reported := stats))
        timeout_seconds = intake.pause_seconds
    channel.send(wire.Unloading())


def run(channel: Channel) -> None:
    (order,) = channel.receive(None)
    device = detect_device(lambda size_bytes: channel.send(wire.Wiring(size_bytes)))
    if not isinstance(order, EngineSettings):
        channel.send(device.info)
        return
    unwire_at_exit(device)
    if order.ranks is None:
        _run_engine(channel, *start_engine(order, device, channel.send))
        return
    from mlxserve.runtime.ranks.group import Group  # it brings pydantic, which one rank does without

    with Group(order.ranks, order, device.info, channel.send) as group:
        _run_engine(channel, *start_engine(order, device, channel.send, group))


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
