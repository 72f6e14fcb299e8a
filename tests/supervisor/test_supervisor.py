import asyncio
import contextlib
import os
import signal
import time

import psutil
import pytest

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError
from mlxserve.core.request import Request
from mlxserve.core.settings import EngineSettings
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.supervisor.timeouts import Timeouts


@contextlib.asynccontextmanager
async def supervised(folder, timeouts):
    supervisor, ready = Supervisor(EngineSettings(folder), timeouts), asyncio.Event()
    task = asyncio.create_task(supervisor.run(lambda progress: None, ready.set))
    assert "loading" in supervisor.problem()
    try:
        await asyncio.wait_for(ready.wait(), 60)
        yield supervisor
    finally:
        task.cancel()
        await asyncio.wait([task])


async def collect(supervisor, request):
    return [output async for output in supervisor.generate(request, time.time())]


def test_a_suspended_engine_turns_unhealthy_and_its_request_resumes(tiny_qwen3, monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32")

    async def scenario():
        async with supervised(
            tiny_qwen3, Timeouts(0.2, 2, ping_seconds=600, max_open_sequences=1)
        ) as supervisor:
            assert psutil.Process(supervisor.info.pid).environ()["MLX_ENABLE_TF32"] == "0"
            with pytest.raises(RequestFailedError, match="cannot run"):
                await collect(supervisor, Request((), 1))
            os.kill(pid := supervisor.info.pid, signal.SIGSTOP)
            await asyncio.sleep(0.6)
            assert supervisor.problem() is None  # an idle engine owes no steps
            stuck = asyncio.create_task(collect(supervisor, Request((1,), 1)))
            while not supervisor.problem():
                await asyncio.sleep(0.01)
            assert "no step" in supervisor.problem()
            with pytest.raises(EngineUnavailableError, match="queue is full"):
                supervisor.admit(1)
            assert len(await stuck) == 1
            assert (supervisor.problem(), psutil.pid_exists(pid)) == (None, False)

    asyncio.run(scenario())


def test_an_engine_that_crashes_at_start_gives_one_line(tmp_path, tiny_qwen3, monkeypatch):
    (tmp_path / "mlx.py").write_text("raise ImportError('no MLX for this processor')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(
        UserError, match=r"^The engine failed to start: ImportError: no MLX for this processor\."
    ):
        asyncio.run(Supervisor(EngineSettings(tiny_qwen3)).run(lambda progress: None, lambda: None))
