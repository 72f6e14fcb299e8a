"""Loading and unloading, against engine processes whose every message the test writes."""

import asyncio

import pytest

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.request import Failure, Output, Request
from mlxserve.core.settings import SharingSettings
from mlxserve.core.status import EngineStats
from tests.server.support import INFO
from tests.supervisor.puppets import CRASH, settle

REQUEST = Request((1,), 1)
LAST = Output(7, "length")


async def ask(supervisor, arrived_at):
    task = asyncio.ensure_future(anext(supervisor.generate(REQUEST, arrived_at)))
    await settle()
    return task


@pytest.fixture
def play(stage):
    return lambda scenario: stage(scenario, sharing=SharingSettings("pet", unloadable=True))


def test_open_requests_outlast_an_unload_and_keep_their_age(play):
    async def scenario(supervisor, engines):
        assert (engines, supervisor.state, supervisor.problem()) == ([], "unloaded", None)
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
        assert [add.request for add in second.received] == [REQUEST, REQUEST]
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
        ([CRASH], "failed to start: it crashed"),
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


def test_a_crash_loads_it_again_only_for_open_requests(play):
    async def scenario(supervisor, engines):
        request = await ask(supervisor, 1)
        await engines[0].say(INFO, CRASH)
        await engines[1].say(INFO)
        await engines[1].emit(finish_reason="length")
        assert (await request).finish_reason == "length"
        await engines[1].say(CRASH)
        await asyncio.sleep(0.01)
        assert (len(engines), supervisor.state, supervisor.problem()) == (2, "failed", None)

    play(scenario)
