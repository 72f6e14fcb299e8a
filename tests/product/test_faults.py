"""The real server, with engines that are killed, crash and hang."""

import asyncio
import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests import tiny
from tests.product.faulty.sitecustomize import CRASHES, EXHAUSTS, HANGS
from tests.product.support import running
from tests.support import ON_MAC
from tests.waiting import wait_for

FAULTY = {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "faulty"), str(Path(__file__).parents[2])])
}
FLAGS = ("--dtype", "float32", "--threads", "1")
LENGTH = 300
LETTERS = {"type": "string", "pattern": f"^[a-z]{{{LENGTH}}}[0-9]{{9}}$"}
REQUESTS = [
    {"ignore_eos": True, "max_tokens": LENGTH, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "word", "schema": LETTERS}}},
    {"ignore_eos": True, "max_tokens": LENGTH, "n": 2, "logprobs": True},
]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=65536)


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def begin(server, **fields):
    return server.chat("Hi", stream=True, seed=1, stream_options={"include_usage": True}, **fields)


def read(stream):
    """Each choice's text, all logprobs, and the usage."""
    *chunks, last = stream
    texts, logprobs = {}, []
    for choice in sorted((each for chunk in chunks for each in chunk.choices), key=lambda each: each.index):
        texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
        logprobs += [entry.logprob for entry in choice.logprobs.content] if choice.logprobs else []
    return texts, logprobs, (last.usage.prompt_tokens, last.usage.completion_tokens)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def check_replies_outlast_a_kill_and_a_poisonous_neighbour(server):
    expected = [read(begin(server, **fields)) for fields in REQUESTS]
    requests = [*REQUESTS, REQUESTS[0] | {"stop": expected[0][0][0][-12:]}]
    expected.append(read(begin(server, **requests[-1])))
    assert expected[-1][2][1] <= LENGTH
    assert expected[-1][0][0] == expected[0][0][0][:-12]
    pid = server.status()["pid"]
    with ThreadPoolExecutor() as threads:
        streams = list(threads.map(lambda fields: begin(server, **fields), requests))
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: "Killed" in server.get("/health").text, "/health to name the cause")
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match=r"stopped the engine twice.*Address Fault"):
                server.complete([1, 2], top_k=CRASHES, ignore_eos=True)
        for found, (texts, logprobs, usage) in zip(threads.map(read, streams), expected, strict=True):
            assert found == (texts, pytest.approx(logprobs, abs=1e-3), usage)
    wait_for(lambda: server.get("/health").is_success, "the restart")
    assert server.status()["restarts_total"] == 3
    assert re.search("Requests to resume: [1-9]", server.log)


def check_the_budget_shrinks(server):
    before = server.status()["kv_capacity_bytes"]
    assert server.complete([1, 2], top_k=EXHAUSTS, ignore_eos=True).usage.completion_tokens == 16
    assert server.status()["kv_capacity_bytes"] < before


def check_a_short_soak(server):
    import soak

    findings = asyncio.run(soak.soak(server.url, seconds=2, clients=24, kill_every_seconds=1))
    assert not findings.tally.faults, soak.report(findings)
    # Two seconds are too few to level off, which the script checks. On a GPU, an engine that is a second old
    # is still compiling kernels, and grows with each.
    for name in findings.series.keys() - ({"engine MiB"} if ON_MAC else set()):
        *earlier, last = soak.peaks_by_third(findings.series[name])
        assert last <= 1.05 * max(earlier) + (4 if name.endswith("MiB") else 8), soak.report(findings)
    assert findings.recovery_seconds


def check_nothing_outlives_the_front(server, home):
    with begin(server, top_k=HANGS, ignore_eos=True):
        wait_for((home / "hangs").exists, "the engine to hang")
        others = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_for(lambda: all(map(is_gone, others)), "the engine to follow its front process", 30)


@pytest.mark.slow
@pytest.mark.usefixtures("benchmarks")
def test_one_server_through_every_fault(tmp_path, tiny_qwen3):
    pool = ("--max-model-len", 1024, "--kv-cache-memory", "4MiB")
    with running(tmp_path, "serve", tiny_qwen3, *FLAGS, *pool, environment=FAULTY) as server:
        check_replies_outlast_a_kill_and_a_poisonous_neighbour(server)
        check_the_budget_shrinks(server)
        check_a_short_soak(server)
        check_nothing_outlives_the_front(server, tmp_path / "home")


@pytest.mark.usefixtures("benchmarks")
def test_the_soak_notices_what_it_looks_for():
    import soak
    from soak_clients import WrongReplyError, check_marks, check_same_answer, read_events

    assert "still grew" in soak.growth("front MiB", list(range(100, 160)))
    assert "still grew" in soak.growth("front MiB", [130 + each / 100 for each in range(60)])
    assert soak.growth("front MiB", [min(each, 130) for each in range(100, 160)]) is None
    with pytest.raises(WrongReplyError, match="another request"):
        check_marks("zqaaaaaa, zqbbbbbb", "zqaaaaaa", {"zqaaaaaa", "zqbbbbbb"})
    with pytest.raises(WrongReplyError, match="no last event"):
        read_events('data: {"choices": []}\n\n')
    alone = {"tokens": ["a"], "token_logprobs": [-0.1], "top_logprobs": [{"a": -0.1, "b": -3}]}
    for change in ({"tokens": ["b"]}, {"token_logprobs": [-1]}):
        with pytest.raises(WrongReplyError, match="alone was"):
            check_same_answer(alone, alone | change)


def test_sigterm_lets_requests_finish_for_a_bounded_time(tmp_path, long_model):
    with running(tmp_path, "serve", long_model, *FLAGS, "--shutdown-timeout", 600) as server:
        engine = psutil.Process(server.status()["pid"])
        endless, short = begin(server, ignore_eos=True), begin(server, **REQUESTS[0])
        engine.suspend()
        server.process.terminate()
        wait_for(lambda: "shutting down" in server.get("/health").text, "the drain to begin")
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete([1])
        engine.resume()
        assert read(short)[2][1] == LENGTH
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 0
        assert is_gone(engine)
        assert "Traceback" not in server.log
