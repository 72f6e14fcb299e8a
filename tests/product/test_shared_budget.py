"""Separate servers, and their real memory, under one budget."""

import contextlib
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from mlxserve.core.memory.ledger import Entry, Ledger, Membership
from mlxserve.core.units import MIB
from tests import tiny
from tests.product.support import refusal, run_command, running
from tests.support import ON_MAC, SMOLLM_135M, hub_model
from tests.waiting import wait_for

pytestmark = pytest.mark.skipif(ON_MAC, reason="sized for the CPU kernels, and reads PSS")


def folders(tmp_path):
    """Two working folders, and the environment that gives their servers one ledger."""
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    return tmp_path / "first", tmp_path / "second", {"MLXSERVE_HOME": str(tmp_path / "home")}


def real_bytes():
    total = 0
    for process in psutil.Process().children(recursive=True):
        try:
            if "mlxserve" in " ".join(process.cmdline()[1:]):
                total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Quick to run, with 32 KiB of KV a token."""
    shape = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    return tiny.write_model(tmp_path_factory.mktemp("wide"), max_position_embeddings=32768, **shape)


@pytest.mark.slow
def test_a_second_server_gets_in_beside_a_saturated_one(tmp_path, wide_model):
    here, there, shared = folders(tmp_path)
    limit_bytes, flags = 800 * MIB, ("--memory-limit", "800MiB", "--threads", 1)
    done, counted, real = threading.Event(), [], []

    def client(index):
        while not done.is_set():
            index += 12
            reply = first.complete(list(tiny.random_tokens(index, 1500)), 20, ignore_eos=True)
            assert reply.usage.completion_tokens == 20

    def watch():
        while not done.wait(0.1):
            counted.append(first.get("/status").json()["memory"]["used_bytes"])
            real.append(real_bytes())

    with (
        running(here, "serve", wide_model, *flags, environment=shared) as first,
        ThreadPoolExecutor(13) as pool,
    ):
        work = [pool.submit(watch), *(pool.submit(client, index) for index in range(12))]
        try:
            wait_for(lambda: counted and counted[-1] > 0.85 * limit_bytes, "the first to fill the budget")
            full_bytes = first.status()["kv_allocated_bytes"]
            with running(there, "serve", wide_model, *flags, environment=shared) as second:
                assert second.complete(list(tiny.random_tokens(0, 3000)), 4).usage.prompt_tokens == 3000
                assert first.status()["kv_allocated_bytes"] < full_bytes / 2
        finally:
            done.set()
        for each in work:
            each.result()
    assert max(counted) <= limit_bytes
    assert 0.5 * limit_bytes < max(real) <= 1.1 * limit_bytes


@pytest.mark.slow
def test_neighbours_that_are_stopped_killed_or_too_large(tmp_path, wide_model):
    here, there, shared = folders(tmp_path)
    flags = ("--memory-limit", "760MiB")
    with (
        running(here, "serve", wide_model, *flags, environment=shared) as first,
        running(there, "serve", wide_model, environment=shared) as second,
    ):
        assert second.get("/status").json()["memory"]["limit_bytes"] == 760 * MIB
        message = refusal(tmp_path, "serve", hub_model(SMOLLM_135M), "--port", 0, environment=shared)
        assert f"(pid {first.status()['pid']}) holds" in message

        first.complete(list(tiny.random_tokens(0, 3000)), 1)
        engine_pid, prompt = first.status()["pid"], list(tiny.random_tokens(1, 6000))
        os.kill(engine_pid, signal.SIGSTOP)
        try:
            assert second.complete([1], 1).usage.completion_tokens == 1
            with pytest.raises(openai.InternalServerError, match=f"pid {engine_pid}, suspended") as error:
                second.client.completions.create(model="", prompt=prompt, max_tokens=1, stream=True)
            assert (error.value.status_code, "Retry-After" in error.value.response.headers) == (503, True)
        finally:
            first.process.kill()
            os.kill(engine_pid, signal.SIGKILL)
        assert second.complete(prompt, 1).usage.prompt_tokens == 6000


def test_two_pinned_models_get_the_context_that_plan_gives(tmp_path, wide_model, tiny_qwen3):
    arguments = (wide_model, tiny_qwen3, "--memory-limit", "600MiB")
    planned = json.loads(run_command(tmp_path, "plan", *arguments, "--json").stdout)["models"][0]
    with running(tmp_path, "serve", *arguments) as server:
        assert server.status()["max_model_len"] == pytest.approx(planned["max_model_len"], rel=0.1)


@pytest.mark.slow
def test_an_engine_carries_on_behind_a_suspended_front(tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=8192)
    with running(tmp_path, "serve", model) as server:
        stream = server.chat("Hi", stream=True, ignore_eos=True, max_tokens=3000, logprobs=True)
        server.process.send_signal(signal.SIGSTOP)
        try:
            ledger = Ledger(tmp_path / "home")
            wait_for(lambda: not any(e.demand_bytes for e in ledger.read().entries), "the request to end")
        finally:
            server.process.send_signal(signal.SIGCONT)
        response = stream.response
        assert sum(line.startswith("data: {") for line in response.iter_lines()) == 3000


def test_a_huge_pool_costs_nothing_at_rest_and_is_given_back_after_use(tmp_path, wide_model):
    flags = ("--pa-gpu-mem", 10**7, "--kv-idle-timeout", 1)
    with running(tmp_path, "serve", wide_model, *flags) as server:
        assert "lowered to" in server.log
        engine = psutil.Process(server.status()["pid"])
        server.complete([1], 1)
        rest_pool_bytes, rest_bytes = server.status()["kv_allocated_bytes"], engine.memory_info().rss
        assert rest_pool_bytes == 64 * MIB
        server.complete([list(tiny.random_tokens(seed, 1000)) for seed in range(8)], 1)
        assert engine.memory_info().rss > rest_bytes + 150 * MIB
        wait_for(lambda: server.status()["kv_allocated_bytes"] == rest_pool_bytes, "the pool to shrink")
        # What the copies for the disk took goes once the last of them is written.
        most_bytes = rest_bytes + rest_pool_bytes + 20 * MIB
        wait_for(lambda: engine.memory_info().rss < most_bytes, "the memory to be given back", 20)


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, timeout=600, trust_env=False, verify=False)


@contextlib.contextmanager
def peak_of_real_bytes():
    """Yield a list whose greatest item is the most that all servers held meanwhile."""
    done, readings = threading.Event(), []

    def watch():
        while not done.wait(0.1):
            readings.append(real_bytes())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield readings
        finally:
            done.set()
        watching.result()


@pytest.mark.parametrize("count", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_a_server_keeps_its_limit_with_a_home_that_cannot_be_written(tmp_path, tiny_qwen3, count):
    # No folder can be made under a file, even by root.
    (tmp_path / "file").touch()
    (tmp_path / "temporary").mkdir()
    environment = {"MLXSERVE_HOME": str(tmp_path / "file/home"), "TMPDIR": str(tmp_path / "temporary")}
    tables = (f'[models.m{n}]\nmodel = "{tiny_qwen3}"\nload = "on-demand"\n' for n in range(count))
    (tmp_path / "config.toml").write_text('memory-limit = "340MiB"\n' + "".join(tables))
    with running(tmp_path, "serve", "--config", "config.toml", environment=environment) as server:
        with peak_of_real_bytes() as real:
            for n in range(count):
                reply = post(server, "/v1/completions", model=f"m{n}", prompt="Hi", max_tokens=2)
                assert reply.status_code == 200, reply.text
        assert [model["state"] for model in server.get("/status").json()["models"]].count("ready") == 1
        assert server.get("/health").status_code == 200
        assert max(real) <= 340 * MIB
    assert not list((tmp_path / "temporary").glob("mlxserve-ledger-*"))


@pytest.mark.slow
def test_two_servers_each_have_their_own_share_of_the_device(tmp_path, wide_model):
    here, there, shared = folders(tmp_path)
    device_bytes = json.loads(run_command(tmp_path, "plan", wide_model, "--json").stdout)["limit_bytes"]
    # As 0.45 would be on a small device: each has room for one such prompt, and not for a second model too.
    arguments = (wide_model, "--gpu-memory-utilization", 420 * MIB / device_bytes)
    planned = json.loads(run_command(tmp_path, "plan", *arguments, "--json").stdout)["models"][0]
    with (
        running(here, "serve", *arguments, environment=shared) as first,
        running(there, "serve", *arguments, environment=shared) as second,
    ):
        prompt = list(tiny.random_tokens(0, planned["max_model_len"] * 9 // 10))
        for server in (first, second):
            assert server.complete(prompt, 1).usage.prompt_tokens == len(prompt)
        report = json.loads(run_command(tmp_path, "ps", "--json", environment=shared).stdout)
    assert report["memory"]["limit_bytes"] == device_bytes
    assert len(report["servers"]) == 2
    for server in report["servers"]:
        assert server["limit_bytes"] == pytest.approx(420 * MIB)
        assert 300 * MIB < server["used_bytes"] <= 420 * MIB


@pytest.mark.slow
def test_a_huge_reply_leaves_the_server_healthy_and_its_memory_credited(tmp_path):
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=32768)
    with running(tmp_path, "serve", model, "--memory-limit", "500MiB") as server:

        def front_bytes():
            return server.get("/status").json()["memory"]["entries"][0]["fixed_bytes"]

        server.chat("Hi", max_tokens=2)
        rest_bytes = wait_for(lambda: front_bytes() > 60 * MIB and front_bytes())
        fields = {"n": 32, "max_tokens": 1000, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
        with peak_of_real_bytes() as real:
            reply = post(
                server, "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **fields
            )
        assert reply.status_code == 200, reply.text
        assert max(real) <= 500 * MIB
        assert server.chat("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        assert server.get("/health").status_code == 200
        wait_for(lambda: front_bytes() <= rest_bytes + 16 * MIB, "the memory to be credited")


@pytest.mark.slow
def test_health_fails_while_a_neighbour_leaves_no_room_and_then_recovers(tmp_path, tiny_qwen3):
    with running(tmp_path, "serve", tiny_qwen3, "--memory-limit", "400MiB") as server:
        neighbour = Membership(Ledger(tmp_path / "home"))
        neighbour.write(Entry(pid=1, server_pid=1, name="neighbour", fixed_bytes=300 * MIB))
        wait_for(lambda: server.get("/health").status_code == 503, "ill health")
        culprit = f"set by --memory-limit of {server.url} (pid {server.process.pid})"
        assert culprit in server.get("/health").text
        reply = post(server, "/v1/completions", prompt="Hi", max_tokens=2)
        assert (reply.status_code, culprit in reply.text) == (503, True)
        neighbour.leave()
        wait_for(lambda: server.get("/health").status_code == 200, "recovery")
        assert server.complete("Hi", 2, ignore_eos=True).usage.completion_tokens == 2
