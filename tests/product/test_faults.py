"""The real server, with engines that are killed, crash and hang."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests import tiny
from tests.product.faulty.sitecustomize import CRASHES, HANGS
from tests.product.support import running, wait_for

FAULTY = {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "faulty"), str(Path(__file__).parents[2])])
}
FLAGS = ("--dtype", "float32", "--threads", "1")
LENGTH = 500
LETTERS = {"type": "string", "pattern": f"^[a-z]{{{LENGTH}}}[0-9]{{9}}$"}
REQUESTS = [
    {"ignore_eos": True, "max_tokens": LENGTH, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "word", "schema": LETTERS}}},
]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=65536)


def begin(server, **fields):
    return server.chat("Hi", stream=True, seed=1, stream_options={"include_usage": True}, **fields)


def read(stream):
    *chunks, last = stream
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, last.usage.prompt_tokens, last.usage.completion_tokens


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_replies_are_the_same_through_a_kill_and_a_poisonous_neighbour(tmp_path, long_model):
    with running(tmp_path, "serve", long_model, *FLAGS, environment=FAULTY) as server:
        expected = [read(begin(server, **fields)) for fields in REQUESTS]
        pid = server.status()["pid"]
        with ThreadPoolExecutor() as threads:
            streams = list(threads.map(lambda fields: begin(server, **fields), REQUESTS))
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: "Killed" in server.get("/health").text, "/health to name the cause")
            with pytest.raises(openai.InternalServerError, match=r"stopped the engine twice.*Address Fault"):
                server.complete([1, 2], top_k=CRASHES, ignore_eos=True)
            assert list(threads.map(read, streams)) == expected
        assert (server.status()["restarts_total"], server.get("/health").status_code) == (3, 200)
        assert "with 2 requests to resume" in server.log

        engine = psutil.Process(server.status()["pid"])
        with begin(server, top_k=HANGS, ignore_eos=True):
            wait_for((tmp_path / "home/hangs").exists, "the engine to hang")
            server.process.kill()
            wait_for(lambda: is_gone(engine), "the engine to follow its front process", 30)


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
        assert read(short)[2] == LENGTH
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 0
        assert is_gone(engine)
        assert "Traceback" not in server.log
