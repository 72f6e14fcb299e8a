"""Ranks that are started over ssh or by hand, that have budgets of their own, and that are lost."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest

from mlxserve.core.errors import UserError
from mlxserve.core.memory.ledger import Entry, Ledger, Membership
from mlxserve.core.memory.shares import spendable_bytes
from mlxserve.core.ranks import SECRET_VARIABLE, Host, Invitation, RankSettings
from mlxserve.core.settings import SharingSettings
from mlxserve.core.units import MIB
from mlxserve.runtime.ranks import launching
from tests import tiny
from tests.product.support import COMMAND
from tests.runtime.ranks.support import (
    PAGE_TOKENS,
    TOLERANCE,
    is_running,
    like_transformers,
    request,
    settings_for,
    supervised,
)
from tests.runtime.support import logprob_errors
from tests.waiting import until, wait_for

TWO_HOSTS = (Host("near"), Host("far"))
# Like ssh, it passes on no variables of its caller's choosing, and the command is outside our process group.
SSH = """#!/bin/sh
echo "$@" >> "$0.calls"
for last; do :; done
exec 3<&0
set -m
MLXSERVE_HOME="$0.home" sh -c "$last" <&3 &
wait $!
"""


def test_over_ssh_a_killed_rank_is_named_and_the_request_resumes_from_disk(
    tiny_qwen3, tmp_path, monkeypatch, caplog
):
    (tmp_path / "ssh").write_text(SSH.replace("/bin/sh", shutil.which("bash")))
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    sharing = SharingSettings(home=tmp_path / "home")

    async def scenario():
        async with supervised(settings_for(tiny_qwen3, RankSettings(TWO_HOSTS), sharing=sharing)) as group:
            first, second = (psutil.Process(rank.pid) for rank in group.info.ranks)
            assert [entry.pid for entry in Ledger(tmp_path / "ssh.home").read().entries] == [second.pid]
            assert not [c for each in (first, second) for c in each.net_connections() if c.status == "LISTEN"]
            prompt = tiny.random_tokens(0, 70)
            await like_transformers(group, tiny_qwen3, request(prompt, 1))
            await until(lambda: group.stats.disk_written_bytes_total)

            long, outputs = request(tiny.random_tokens(1, 5), 40), []
            async for output in group.generate(long, time.time()):
                outputs.append(output)
                if len(outputs) == 1:
                    second.kill()
            assert max(logprob_errors(tiny_qwen3, long, outputs)) < TOLERANCE
            await until(lambda: group.stats.restarts_total == 1 and group.state == "ready")
            assert "rank 1 on far was lost: it was ended by the signal 'Killed" in caplog.text
            assert not is_running(first.pid)

            [again] = await like_transformers(group, tiny_qwen3, request(prompt, 2))
            assert again[0].cached_tokens >= PAGE_TOKENS

    asyncio.run(scenario())
    assert (tmp_path / "ssh.calls").read_text().splitlines()[0].endswith("-m mlxserve.launcher.rank_watchdog")


@pytest.mark.parametrize(
    ("missing", "advice"),
    [
        ("mlxserve.no_such_package.rank_watchdog", "another release of mlxserve. Install mlxserve "),
        ("mlxserve.no_such_module", "another release of mlxserve. Install mlxserve "),
        ("no_mlxserve.launcher", "mlxserve be installed for"),
    ],
)
def test_a_host_with_another_release_is_told_from_one_with_none(monkeypatch, missing, advice):
    monkeypatch.setattr(launching, "_SSH", ("sh", "-c", 'exec sh -c "$3"', "ssh"))
    monkeypatch.setattr(launching, "WATCHDOG_MODULE", missing)
    child = launching.Child(RankSettings(TWO_HOSTS), Invitation("127.0.0.1", 1, 1, "secret"))
    wait_for(lambda: child.has_ended)
    assert advice in child.advice()


@pytest.fixture
def by_hand(tmp_path, monkeypatch):
    """The settings of a server that waits for a worker, and a function that starts one."""
    monkeypatch.setenv(SECRET_VARIABLE, "sixteen or more characters")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    workers = []

    def start(*flags):
        command = [*COMMAND, "worker", "{}:{}".format(*address), *map(str, flags)]
        environment = os.environ | {"MLXSERVE_HOME": str(tmp_path / "far")}
        workers.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
        return workers[-1]

    yield RankSettings(TWO_HOSTS, address=address, by_hand=True), start
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
        worker.communicate(timeout=60)


def test_a_worker_obeys_its_own_budget_and_leaves_with_the_server(tiny_qwen3, tmp_path, by_hand):
    ranks, start_worker = by_hand
    worker, ledger = start_worker("--memory-limit", "400MiB"), Ledger(tmp_path / "far")

    async def scenario():
        async with supervised(settings_for(tiny_qwen3, ranks)) as group:
            assert group.info.limit_bytes > 400 * MIB > group.info.kv_capacity_bytes
            prompt = tiny.random_tokens(0, 40)
            await like_transformers(group, tiny_qwen3, request(prompt, 2))
            (held,) = ledger.read().entries
            assert held.pool_bytes >= group.stats.kv_allocated_tokens * group.info.kv_bytes_per_token > 0

            # A neighbour on the worker's machine leaves it a quarter of that pool.
            wanted_bytes = spendable_bytes(ledger.read()) - held.fixed_bytes - held.pool_bytes // 4
            neighbour, before_tokens = Membership(ledger), group.stats.kv_allocated_tokens
            neighbour.write(Entry(pid=os.getpid(), fixed_bytes=wanted_bytes, fixed_wanted_bytes=wanted_bytes))
            await until(lambda: group.stats.kv_allocated_tokens <= before_tokens // 4)
            [hit] = await like_transformers(group, tiny_qwen3, request(prompt, 2))
            assert hit[0].cached_tokens == 2 * PAGE_TOKENS
            assert ledger.read().used_bytes <= spendable_bytes(ledger.read())
            neighbour.leave()

    asyncio.run(scenario())
    assert worker.wait(60) == 0


def test_a_worker_with_other_weights_is_refused(tiny_qwen3, tmp_path, by_hand):
    ranks, start_worker = by_hand
    other = shutil.copytree(tiny_qwen3, tmp_path / "other")
    tiny.edit_weights(other, lambda name, old: old * 2 if name.endswith("1.mlp.up_proj.weight") else old)
    worker = start_worker("--model", other)

    async def scenario():
        async with supervised(settings_for(tiny_qwen3, ranks)):
            pass

    with pytest.raises(UserError, match="rank 1 on far has other weights"):
        asyncio.run(scenario())
    assert worker.wait(60) == 1
    assert "other weights" in worker.stderr.read()
