"""Faults that users of other servers have reported, each tried on the real server with a tiny model."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from mlxserve.core.units import MIB
from tests import tiny
from tests.product.support import running
from tests.waiting import wait_for

POOL_TOKENS = 1024
BYTES_PER_TOKEN = 2 * 2 * 2 * 64 * 4
PAGE_TOKENS = 32
LONG = 60_000


def prompt(seed, length):
    return list(tiny.random_tokens(seed, length))


def at_once(function, arguments):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(function, arguments))


@contextlib.contextmanager
def abandoned(server, **fields):
    """A request whose socket closes, unread, when the block ends."""
    body = json.dumps({"max_tokens": LONG, "ignore_eos": True} | fields).encode()
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        connection.sendall(head.encode() + body)
        yield


@pytest.fixture(scope="module")
def small_pool(tmp_path_factory, tiny_qwen3):
    flags = ("--dtype", "float32", "--kv-cache-memory", POOL_TOKENS * BYTES_PER_TOKEN)
    with running(tmp_path_factory.mktemp("server"), "serve", tiny_qwen3, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    template = tiny.TEMPLATE + "<think>\n"
    return tiny.write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=65536, template=template)


@pytest.fixture(scope="module")
def one_at_a_time(tmp_path_factory, long_model):
    flags = ("--max-num-seqs", "1", "--max-num-batched-tokens", "16")
    with running(tmp_path_factory.mktemp("server"), "serve", long_model, *flags) as server:
        yield server


@pytest.mark.parametrize("length", [PAGE_TOKENS, 2 * PAGE_TOKENS, 77])
def test_the_same_greedy_prompt_twice(small_pool, length):
    first, second = (small_pool.complete(prompt(length, length), temperature=0) for _ in range(2))
    assert second.choices[0].text == first.choices[0].text
    assert second.usage.prompt_tokens_details.cached_tokens == (length - 1) // PAGE_TOKENS * PAGE_TOKENS


@pytest.mark.slow
def test_two_copies_of_a_cached_prompt_then_a_disconnect_then_sigterm(tmp_path, long_model):
    with running(tmp_path, "serve", long_model) as server:
        cached = prompt(0, 4 * PAGE_TOKENS)
        server.complete(cached, 1)
        with abandoned(server, prompt=cached, stream=True), abandoned(server, prompt=cached):
            wait_for(lambda: server.status()["running"] == 2, "both copies")
        server.wait_until_idle()
        with abandoned(server, prompt=cached, stream=True):
            wait_for(lambda: server.status()["running"] == 1, "a request to be open")
            engine_pid = server.status()["pid"]
            server.process.terminate()
            assert server.process.wait(20) == 0
        assert not psutil.pid_exists(engine_pid)
        assert "Traceback" not in server.log


def test_requests_with_and_without_a_penalty_overlap(small_pool):
    def text(fields):
        return (
            small_pool.complete(prompt(1, 9), 150, ignore_eos=True, temperature=0, **fields).choices[0].text
        )

    mixes = [
        {},
        {"repetition_penalty": 1.4},
        {"presence_penalty": 2},
        {"frequency_penalty": 0.5, "logprobs": 2},
    ]
    alone = list(map(text, mixes))
    assert len(set(alone)) == len(mixes)
    assert at_once(text, mixes) == alone


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(600, 20), (100, 500)])
def test_four_requests_of_600_tokens_in_a_pool_of_1024(small_pool, prompt_tokens, max_tokens):
    prompts = [prompt(100 + n, prompt_tokens) for n in range(4)]
    preemptions_before = small_pool.status()["preemptions_total"]
    together = small_pool.complete(prompts, max_tokens, ignore_eos=True, temperature=0)
    assert together.usage.completion_tokens == 4 * max_tokens
    assert (small_pool.status()["preemptions_total"] > preemptions_before) == (max_tokens == 500)
    alone = small_pool.complete(prompts[-1], max_tokens, ignore_eos=True, temperature=0)
    assert together.choices[-1].text == alone.choices[0].text


def test_a_prompt_longer_than_the_window_disturbs_nobody(small_pool):
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(small_pool.complete, prompt(0, 24), 10**6, ignore_eos=True)
        with pytest.raises(openai.BadRequestError, match=r"1024.*1500") as refusal:
            small_pool.complete(prompt(0, 1500))
    assert refusal.value.code == "context_length_exceeded"
    assert neighbour.result().usage.total_tokens == POOL_TOKENS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt_tokens", "counter"), [(LONG, "prefill_tokens_total"), (1, "generated_tokens_total")]
)
def test_the_socket_closes_in_prefill_or_decode(one_at_a_time, stream, prompt_tokens, counter):
    server, before = one_at_a_time, one_at_a_time.status()[counter]
    with abandoned(server, prompt=prompt(int(stream), prompt_tokens), stream=stream):
        wait_for(lambda: server.status()[counter] > before, "work to start")
    server.wait_until_idle()
    assert server.status()[counter] - before < LONG / 2


@pytest.mark.parametrize("stream", [False, True])
def test_the_socket_closes_while_queued(one_at_a_time, stream):
    server, before = one_at_a_time, one_at_a_time.status()["prompt_tokens_total"]
    with abandoned(server, prompt=[1]):
        wait_for(lambda: server.status()["running"], "the first request")
        with abandoned(server, prompt=[2, 3], stream=stream):
            wait_for(lambda: server.status()["waiting"], "the second to queue")
        wait_for(lambda: not server.status()["waiting"], "the queue to empty")
    server.wait_until_idle()
    assert server.status()["prompt_tokens_total"] == before + 1


@pytest.mark.slow
def test_memory_levels_off_over_200_distinct_prompts(small_pool):
    def send(seed):
        if seed % 4:
            small_pool.complete(prompt(seed, 900), 2)
        else:
            with abandoned(small_pool, prompt=prompt(seed, 900), stream=True):
                small_pool.status()

    def used_after(seeds):
        at_once(send, seeds)
        small_pool.wait_until_idle()
        return small_pool.get("/status").json()["memory"]

    warm, later = used_after(range(1000, 1050)), used_after(range(1050, 1200))
    # Had the 150 later prompts been kept, they would take over 250 MiB.
    assert later["used_bytes"] < min(warm["used_bytes"] + 20 * MIB, later["limit_bytes"])
    assert small_pool.status()["kv_allocated_bytes"] == POOL_TOKENS * BYTES_PER_TOKEN


def test_equal_seeds_match_and_the_rest_differ(small_pool):
    texts = [
        small_pool.complete([1, 2], 40, temperature=1, seed=seed, ignore_eos=True).choices[0].text
        for seed in (1, 2, 1, None, None)
    ]
    assert texts[0] == texts[2]
    assert len(set(texts)) == 4


def test_history_with_null_content_and_broken_arguments(small_pool):
    calls = [
        {"id": str(index), "type": "function", "function": {"name": "read", "arguments": arguments}}
        for index, arguments in enumerate(["", '{"path": "a'])
    ]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "0", "content": "done"},
    ]
    reply = small_pool.client.chat.completions.create(model="any", messages=messages, max_tokens=1)
    assert reply.usage.completion_tokens == 1


def test_json_schema_on_a_thinking_model_starts_after_the_thinking(one_at_a_time):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "verdict", "schema": schema | {"additionalProperties": False}},
    }
    reply = one_at_a_time.chat(
        "Well?", response_format=response_format, seed=3, temperature=5, max_tokens=5000
    )
    message = reply.choices[0].message
    assert len(message.reasoning_content) > 3
    assert json.loads(message.content) in ({"ok": True}, {"ok": False})
