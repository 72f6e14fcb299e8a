import asyncio
from pathlib import Path

import pytest

from mlxserve.core.settings import EngineSettings
from mlxserve.supervisor import supervisor as module
from mlxserve.supervisor.process import EngineProcess
from mlxserve.supervisor.timeouts import Timeouts
from tests.supervisor.puppets import Puppet, settle


@pytest.fixture
def stage(monkeypatch):
    """Runs `scenario(supervisor, engines)` against puppets. By default, restarts are immediate."""
    engines = []

    async def spawn(settings):
        engines.append(Puppet(settings))
        return engines[-1]

    async def supervise(scenario, timeouts=None, **settings):
        engines.clear()
        supervisor = module.Supervisor(
            EngineSettings(Path(), **settings), Timeouts(**{"first_delay_seconds": 0} | (timeouts or {}))
        )
        running = asyncio.create_task(supervisor.run(lambda progress: None, lambda: None))
        await settle()
        await asyncio.wait_for(scenario(supervisor, engines), 30)
        assert not running.done(), running.result()  # which raises what ended it

    monkeypatch.setattr(EngineProcess, "spawn", spawn)
    monkeypatch.setattr(module, "CHECK_EVERY_SECONDS", 0.005)
    return lambda *arguments, **settings: asyncio.run(supervise(*arguments, **settings))
