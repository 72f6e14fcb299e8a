"""Large replies and long queues, against a small server's real memory. tests/server has quick versions."""

import asyncio
import json
import random

import httpx
import pytest

from mlxserve.core.units import MIB
from tests import tiny
from tests.product.support import running
from tests.product.test_largest_requests import watching
from tests.support import ON_MAC

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_MAC, reason="sized for the CPU kernels, and reads PSS")]

LIMIT_BYTES = 500 * MIB
SMALL = {"num_hidden_layers": 1, "intermediate_size": 64, "head_dim": 32, "max_position_embeddings": 32768}


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("small"), **SMALL)


def post(server, path, body):
    response = httpx.post(server.url + path, json=body, timeout=600, trust_env=False)
    assert response.status_code == 200, response.text
    return response.json()


def check_afterwards(server, sizes):
    assert max(sizes) <= LIMIT_BYTES, f"{max(sizes) / MIB:.0f} MiB"
    assert server.complete("hi", 2, ignore_eos=True).usage.completion_tokens == 2
    assert "Traceback" not in server.log


def test_many_choices_with_logprobs(tmp_path, small_model):
    body = {"n": 32, "max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with running(tmp_path, "serve", small_model, "--memory-limit", LIMIT_BYTES) as server:
        with watching(server.process.pid) as sizes:
            reply = post(
                server, "/v1/chat/completions", body | {"messages": [{"role": "user", "content": "a"}]}
            )
        check_afterwards(server, sizes)
    entries = [entry for choice in reply["choices"] for entry in choice["logprobs"]["content"]]
    assert (len(entries), {len(entry["top_logprobs"]) for entry in entries}) == (32_000, {20})


def test_many_wide_embeddings(tmp_path):
    model = tiny.write_model(tmp_path / "wide", **SMALL, hidden_size=4096)
    with running(tmp_path, "serve", model, "--memory-limit", LIMIT_BYTES) as server:
        with watching(server.process.pid) as sizes:
            reply = post(server, "/v1/embeddings", {"input": [f"text {index}" for index in range(2048)]})
        check_afterwards(server, sizes)
    assert [(each["index"], len(each["embedding"])) for each in reply["data"]] == [
        (i, 4096) for i in range(2048)
    ]


def test_many_long_prompts_advance_or_are_refused(tmp_path, small_model):
    rng = random.Random(0)
    shared = [rng.randrange(256) for _ in range(19_998)]  # so that the prefix cache spares most of the work

    async def send_all(url):
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
            bodies = (json.dumps({"prompt": [*shared, *divmod(i, 256)], "max_tokens": 2}) for i in range(400))
            return await asyncio.gather(*(http.post("/v1/completions", content=body) for body in bodies))

    with running(tmp_path, "serve", small_model, "--memory-limit", LIMIT_BYTES) as server:
        with watching(server.process.pid) as sizes:
            replies = asyncio.run(send_all(server.url))
        check_afterwards(server, sizes)
    refused = [reply for reply in replies if reply.status_code != 200]
    assert len(refused) < 300
    assert all(reply.status_code == 503 and "--memory-limit" in reply.text for reply in refused)


def test_a_batch_does_not_time_out_behind_itself(tmp_path, small_model):
    flags = ("--queue-timeout", 1, "--max-num-seqs", 2)
    with running(tmp_path, "serve", small_model, *flags) as server:
        reply = server.complete([f"prompt {index}" for index in range(128)], 40, ignore_eos=True)
    assert reply.usage.completion_tokens == 128 * 40
