"""Starts that must wait or fail, replaced files and suspensions, against engines that the test plays."""

import asyncio
import errno
import time
from pathlib import Path

import pytest

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError
from mlxserve.core.memory.tenant import SHARE_GRANTED, WAITING_FOR_MEMORY
from mlxserve.core.settings import EngineSettings, SharingSettings
from mlxserve.launcher.http_server import AwakeLoop
from mlxserve.supervisor import supervisor as module
from mlxserve.supervisor.process import EngineProcess
from mlxserve.supervisor.timeouts import Timeouts
from tests.server.support import INFO
from tests.supervisor.puppets import CRASH, Puppet, settle
from tests.supervisor.test_on_demand import ask
from tests.waiting import until


class House:
    """The supervisors of one server."""

    def __init__(self):
        self.engines, self.tasks, self.files, self.refused_spawns = [], [], ("old",), 0
        self.neighbours = module.Neighbours()

    async def spawn(self, settings):
        if self.refused_spawns:
            self.refused_spawns -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        self.engines.append(Puppet(settings))
        return self.engines[-1]

    def add(self, name="pet", on_demand=True, queue_seconds=300, files=None, **timeouts):
        sharing = SharingSettings(name, unloadable=on_demand, queue_seconds=queue_seconds)
        timeouts = Timeouts(first_delay_seconds=0, **timeouts)
        supervisor = module.Supervisor(
            EngineSettings(Path(), sharing=sharing),
            timeouts,
            "",
            files or self.files,
            lambda before: files or self.files,
        )
        self.tasks.append(asyncio.create_task(supervisor.run(print, lambda: None, self.neighbours)))
        return supervisor

    async def engine(self, number):
        await until(lambda: len(self.engines) > number, 10)
        return self.engines[number]

    async def load(self, number, supervisor):
        await (engine := await self.engine(number)).say(INFO)
        await until(lambda: supervisor.state == "ready", 10)
        await settle()
        return engine


@pytest.fixture
def play(monkeypatch):
    async def watched(scenario):
        await scenario(house)
        assert not any(task.done() for task in house.tasks)

    house = House()
    monkeypatch.setattr(EngineProcess, "spawn", house.spawn)
    monkeypatch.setattr(module, "CHECK_EVERY_SECONDS", 0.005)
    monkeypatch.setattr(module, "_SPAWN_RETRY_SECONDS", 0.001)
    with asyncio.Runner(loop_factory=AwakeLoop) as runner:
        yield lambda scenario: runner.run(watched(scenario))


def test_an_engine_starts_only_when_the_one_before_has_its_share_or_is_not_wanted(play):
    async def scenario(house):
        requests = [await ask(house.add(name), 1) for name in "abcd"]
        with pytest.raises(EngineUnavailableError, match="still waiting for memory after --queue-timeout"):
            await (await ask(house.add("hasty", queue_seconds=0.05), 1))
        await (await house.engine(0)).say(wire.Progress("Waiting for memory"))
        assert len(house.engines) == 1
        await house.engines[0].say(wire.Progress(SHARE_GRANTED))
        second = await house.engine(1)
        requests[2].cancel()
        requests[1].cancel()
        await house.engine(2)
        assert second.is_closed
        assert [engine.settings.sharing.name for engine in house.engines] == ["a", "b", "d"]

    play(scenario)


def test_a_load_that_waits_for_memory_lets_each_smaller_model_go_first_once(play, monkeypatch):
    async def scenario(house):
        sizes = {"large": 9, "alike": 9, "small": 1}
        models = {name: house.add(name, files=((name, 0, size, 0, 0),)) for name, size in sizes.items()}
        request = await ask(models["large"], 1)
        await (first := await house.engine(0)).say(wire.Progress(WAITING_FOR_MEMORY))
        alike = await ask(models["alike"], 1)
        await asyncio.sleep(0.05)
        assert not first.is_closed
        alike.cancel()
        small = await ask(models["small"], 1)
        await (await house.load(1, models["small"])).emit(finish_reason="length")
        await small
        await (await house.engine(2)).say(wire.Progress(WAITING_FOR_MEMORY))
        await models["small"].unload_if_idle()
        await ask(models["small"], 2)
        await asyncio.sleep(0.05)
        assert [engine.settings.sharing.name for engine in house.engines] == ["large", "small", "large"]
        await (await house.load(2, models["large"])).emit(finish_reason="length")
        assert (await request).finish_reason == "length"

    monkeypatch.setattr(module, "_STEP_ASIDE_SECONDS", 0)
    play(scenario)


def test_a_load_that_finds_no_room_tries_again_once_an_idle_neighbour_has_gone(play):
    async def scenario(house):
        idle, wanted = house.add("idle"), house.add("wanted")
        house.neighbours.make_room = idle.unload_if_idle
        request = await ask(idle, 1)
        first = await house.load(0, idle)
        assert not await idle.unload_if_idle()
        await first.emit(finish_reason="length")
        await request
        request = await ask(wanted, 2)
        await (await house.engine(1)).say(wire.Progress("Waiting for memory"), wire.Fatal("No room."))
        await house.engine(2)
        assert (first.is_closed, idle.state, request.done()) == (True, "unloaded", False)
        await house.engines[2].say(wire.Progress("Waiting for memory"), wire.Fatal("No room."))
        with pytest.raises(EngineUnavailableError, match="No room"):
            await request

    play(scenario)


@pytest.mark.parametrize("on_demand", [False, True])
def test_an_engine_whose_files_changed_while_it_loaded_serves_nobody(play, on_demand):
    async def scenario(house):
        supervisor = house.add(on_demand=on_demand)
        if on_demand:
            await ask(supervisor, 0)
        crashing = await house.load(0, supervisor)
        request = await ask(supervisor, 1)
        await crashing.say(CRASH)
        first = await house.engine(1)
        house.files = ("new",)
        await first.say(INFO)
        with pytest.raises(EngineUnavailableError, match="files were replaced"):
            await request
        await ask(supervisor, 2)
        second = await house.load(2, supervisor)
        assert (first.received, first.is_closed, len(second.received)) == ([], True, 1)

    play(scenario)


def test_a_restart_that_lacks_descriptors_ends_no_reply(play):
    async def scenario(house):
        supervisor = house.add(on_demand=False)
        first = await house.load(0, supervisor)
        request, house.refused_spawns = await ask(supervisor, 1), 5
        await first.say(CRASH)
        await (await house.load(1, supervisor)).emit(finish_reason="length")
        assert (await request).finish_reason == "length"

    play(scenario)


def test_a_load_that_lacks_descriptors_fails_its_request_and_the_next_succeeds(play):
    async def scenario(house):
        supervisor, house.refused_spawns = house.add(), 1
        with pytest.raises(EngineUnavailableError, match="could not be started: Too many open files"):
            await (await ask(supervisor, 1))
        await ask(supervisor, 2)
        assert len((await house.load(0, supervisor)).received) == 1

    play(scenario)


def test_a_suspension_counts_toward_no_timeout(play, monkeypatch):
    async def suspend():
        offsets.append(3600)
        await asyncio.sleep(0.03)

    async def scenario(house):
        supervisor = house.add(idle_seconds=900)
        request = await ask(supervisor, 1)
        first = await house.load(0, supervisor)
        await suspend()  # while a step is owed
        assert (supervisor.problem(), first.is_closed) == (None, False)
        await first.say(CRASH)
        await house.engine(1)
        await suspend()  # while the request waits for the restart
        supervisor.admit(1)
        await (await house.load(1, supervisor)).emit(finish_reason="length")
        assert (await request).finish_reason == "length"
        await suspend()  # while it is idle
        assert (supervisor.state, len(house.engines)) == ("ready", 2)

    offsets, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(offsets))
    play(scenario)
