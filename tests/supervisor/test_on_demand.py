"""Loading and unloading, against engine processes whose every message the test writes."""

import asyncio
from pathlib import Path

import pytest

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.settings import EngineSettings, SharingSettings
from mlxserve.core.status import EngineStats
from mlxserve.supervisor.process import EngineProcess
from mlxserve.supervisor.supervisor import Supervisor
from tests.server.support import INFO

REQUEST = Request((1,), 1)
LAST = Output(7, "length")


class Puppet:
    last_output = ""

    def __init__(self, settings):
        self.settings, self.received, self.is_closed = settings, [], False
        self._outbox = asyncio.Queue()

    async def say(self, message):
        """None ends the process."""
        self._outbox.put_nowait(message)
        await settle()

    def send(self, message):
        self.received.append(message)

    async def messages(self):
        while message := await self._outbox.get():
            yield message

    async def explain_exit(self):
        return "it crashed"

    async def close(self):
        self.is_closed = True


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def ask(supervisor, arrived_at):
    task = asyncio.ensure_future(anext(supervisor.generate(REQUEST, arrived_at)))
    await settle()
    return task


@pytest.fixture
def play(monkeypatch):
    engines = []

    async def spawn(settings):
        engines.append(Puppet(settings))
        return engines[-1]

    async def supervise(scenario):
        supervisor = Supervisor(EngineSettings(Path(), sharing=SharingSettings("pet", unloadable=True)))
        running = asyncio.create_task(supervisor.run(lambda progress: None, lambda: None))
        await settle()
        assert (engines, supervisor.state, supervisor.problem()) == ([], "unloaded", None)
        await asyncio.wait_for(scenario(supervisor, engines), 10)
        assert not running.done()

    monkeypatch.setattr(EngineProcess, "spawn", spawn)
    return lambda scenario: asyncio.run(supervise(scenario))


def test_open_requests_outlast_an_unload_and_keep_their_age(play):
    async def scenario(supervisor, engines):
        leaves, younger, older = [await ask(supervisor, arrived_at) for arrived_at in (10, 30, 20)]
        assert (engines[0].settings.sharing.needed_since, engines[0].received) == (10, [])
        assert supervisor.stats.waiting == 3
        leaves.cancel()
        await settle()
        await engines[0].say(INFO)
        await engines[0].say(wire.Unloading())
        first, second = engines
        assert (first.is_closed, second.settings.sharing.needed_since) == (True, 20)
        await second.say(INFO)
        assert second.received == first.received
        assert [add.arrived_at for add in second.received] == [20, 30]
        events = zip(second.received, (LAST, Failure("No room.", can_retry=True)), strict=True)
        await second.say(wire.Report([(add.request_id, event) for add, event in events], EngineStats()))
        assert await older == LAST
        with pytest.raises(EngineUnavailableError, match="No room"):
            await younger
        await second.say(wire.Unloading())
        assert (len(engines), supervisor.state, supervisor.problem()) == (2, "unloaded", None)

    play(scenario)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([wire.Fatal("It does not fit.")], "pet could not be loaded. It does not fit."),
        ([None], "failed to start: it crashed"),
        ([INFO, None], "The engine stopped"),
    ],
)
def test_a_failure_ends_the_open_requests_and_the_next_tries_again(play, messages, words):
    async def scenario(supervisor, engines):
        request = await ask(supervisor, 1)
        for message in messages:
            await engines[0].say(message)
        with pytest.raises(EngineUnavailableError, match=words):
            await request
        assert (len(engines), supervisor.state, supervisor.problem()) == (1, "failed", None)
        await ask(supervisor, 2)
        await engines[1].say(INFO)
        assert [add.arrived_at for add in engines[1].received] == [2]

    play(scenario)
