"""How an engine process is ended, with a small program in its place."""

import asyncio
import os
import signal
import socket
import sys

import psutil
import pytest

from mlxserve.core import settings, wire
from mlxserve.core.request import Request
from mlxserve.core.units import GIB
from mlxserve.supervisor.process import EngineProcess
from tests.waiting import until

# It never reads its socket, like an engine that is stuck. A signal makes it unwire, which takes a second.
ENGINE = """
import pathlib, signal, socket, sys, time
from mlxserve.core import wire

def unwire(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1)
    pathlib.Path(sys.argv[1]).touch()
    sys.exit()

signal.signal(signal.SIGTERM, unwire)
front = socket.socket(fileno=int(sys.argv[3]))
front.sendall(wire.encode(wire.Wiring(int(sys.argv[2]))))
time.sleep(600)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives a started engine that has wired so many bytes, its process, and the file that unwiring leaves."""
    monkeypatch.setattr(settings, "_LEAST_SECONDS", 0.01)
    spawn, unwired, children = asyncio.create_subprocess_exec, tmp_path / "unwired", []

    async def started(wired_bytes):
        async def spawn_stand_in(*command, **options):
            if "mlxserve.runtime.process" in command:
                command = (sys.executable, "-c", ENGINE, unwired, str(wired_bytes), command[-1])
            children.append(await spawn(*command, **options))
            return children[-1]

        monkeypatch.setattr(asyncio, "create_subprocess_exec", spawn_stand_in)
        engine = await EngineProcess.spawn(wire.Ping())
        assert await anext(engine.messages()) == wire.Wiring(wired_bytes)
        return engine, children[0], unwired

    return started


@pytest.mark.parametrize(("wired_bytes", "has_time"), [(1, False), (400 * GIB, True)])
def test_the_grace_grows_with_the_wired_size_even_for_a_suspended_engine(start, wired_bytes, has_time):
    async def scenario():
        engine, process, unwired = await start(wired_bytes)
        os.kill(process.pid, signal.SIGSTOP)
        await engine.close()
        assert (unwired.exists(), psutil.pid_exists(process.pid)) == (has_time, False)

    asyncio.run(scenario())


def test_the_reaper_gives_the_same_grace_when_the_front_stops_waiting(start):
    async def scenario():
        engine, process, unwired = await start(400 * GIB)
        closing = asyncio.create_task(engine.close(gently=True))
        await asyncio.sleep(0)
        closing.cancel()
        assert await asyncio.wait_for(process.wait(), 60) == 0
        assert unwired.exists()
        await until(lambda: not any("mlxserve-reaper" in each.cmdline() for each in living_children()))

    def living_children():
        return [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]

    asyncio.run(scenario())


def test_a_long_prompt_does_not_wait_for_the_engine_to_read(start, monkeypatch):
    socketpair = socket.socketpair

    def as_on_a_mac():
        pair = socketpair()
        for end in pair:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        return pair

    async def scenario():
        monkeypatch.setattr(socket, "socketpair", as_on_a_mac)
        engine, _, _ = await start(1)
        engine.send(wire.Add(0, Request(tuple(range(100_000, 140_000)), 1), 0))
        unsent_bytes = engine._writer.transport.get_write_buffer_size()
        await engine.close()
        assert unsent_bytes == 0

    asyncio.run(scenario())
