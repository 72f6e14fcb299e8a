"""Real groups of ranks under the supervisor, without HTTP."""

import asyncio
import contextlib
import time

import psutil

from mlxserve.core.ranks import Host, RankSettings
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import EngineSettings
from mlxserve.supervisor.supervisor import Supervisor
from mlxserve.supervisor.timeouts import Timeouts
from tests.runtime.support import logprob_errors
from tests.waiting import wait_for

PAGE_TOKENS = 16
TOLERANCE = 0.01


def local(size, **options):
    return RankSettings((Host(),) * size, **options)


def settings_for(folder, ranks, **changes):
    usual = {"dtype": "float32", "page_tokens": PAGE_TOKENS, "max_step_tokens": 24, "max_num_seqs": 8}
    return EngineSettings(
        folder, ranks=ranks, **usual | {"step_seconds": None, "speculative": "off"} | changes
    )


@contextlib.asynccontextmanager
async def supervised(settings):
    # A loaded machine restarts slowly.
    timeouts = Timeouts(resume_seconds=200, rank_loss_seconds=200)
    supervisor, ready = Supervisor(settings, timeouts), asyncio.Event()
    task = asyncio.create_task(supervisor.run(lambda progress: None, ready.set))
    try:
        await asyncio.wait([task, asyncio.create_task(ready.wait())], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        yield supervisor
    finally:
        task.cancel()
        await asyncio.wait([task])
    wait_for(lambda: not any(is_running(rank.pid) for rank in supervisor.info.ranks), "the ranks to end")


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def request(prompt, max_tokens, **options):
    return Request(tuple(prompt), max_tokens, Sampling(seed=len(prompt)), logprobs=5, **options)


async def collect(supervisor, request):
    return [output async for output in supervisor.generate(request, time.time())]


async def like_transformers(supervisor, folder, *requests):
    results = await asyncio.gather(*(collect(supervisor, each) for each in requests))
    for each, outputs in zip(requests, results, strict=True):
        assert len(outputs) == each.max_tokens
        assert max(logprob_errors(folder, each, outputs)) < TOLERANCE
    return results
