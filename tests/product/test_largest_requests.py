"""Random mixes of the largest requests that the limits allow, against the real memory of a small server."""

import asyncio
import contextlib
import gzip
import json
import random
import string
import threading
from collections import Counter

import httpx
import psutil
import pytest

from mlxserve.core.units import MIB
from tests import tiny
from tests.product.support import running
from tests.support import ON_MAC
from tests.waiting import wait_for

pytestmark = pytest.mark.skipif(ON_MAC, reason="sized for the CPU kernels, and reads PSS")

LIMIT_BYTES = 500 * MIB
CONTEXT_TOKENS = 32768
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = ("first-key-0123", "second-key-4567")
TOOLS_TEMPLATE = "{% for tool in tools or [] %}<tool_call>{{ tool | tojson }}</tool_call>{% endfor %}"


def text(rng, chars):
    words = " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 9))) for _ in range(4000))
    return (words * (chars // len(words) + 1))[:chars]


def said(content):
    return [{"role": "user", "content": content}]


def with_schema(rng, schema):
    output = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return CHAT, {"messages": said(text(rng, 20)), "response_format": output, "max_tokens": 8000}


def long_string(rng):
    return {"type": "string", "minLength": 4000, "maxLength": rng.randint(8000, 100_000)}


def tool(rng, index):
    return {"name": f"t{index}", "description": text(rng, 8), "parameters": {"type": "object"}}


LONG_REPLY = {"max_tokens": 30000, "ignore_eos": True}
KINDS = {
    "text": lambda rng: (CHAT, {"messages": said(text(rng, 15 * MIB))}),
    "one word": lambda rng: (COMPLETIONS, {"prompt": rng.choice("aé語") * (2 * MIB)}),
    "messages": lambda rng: (CHAT, {"messages": said(text(rng, 1500)) * 10_000}),
    "values": lambda rng: (CHAT, {"messages": said("hi"), "metadata": {"a": [{"b": 0.5}] * 260_000}}),
    "numbers": lambda rng: (COMPLETIONS, {"prompt": [1000.5] * 2_000_000}),
    "context": lambda rng: (CHAT, {"messages": said(text(rng, CONTEXT_TOKENS - 200)), "max_tokens": 100}),
    "choices": lambda rng: (COMPLETIONS, {"prompt": text(rng, 16000), "n": 256, "max_tokens": 16000}),
    "prompts": lambda rng: (COMPLETIONS, {"prompt": [f"{i}" + text(rng, 16000) for i in range(8)] * 32}),
    "logprobs": lambda rng: (
        CHAT,
        {"messages": said("hi"), "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
        | rng.choice(({"n": 32, "max_tokens": 1000}, {"n": 256, "max_tokens": 30000}, {"n": 1})),
    ),
    "echo": lambda rng: (
        COMPLETIONS,
        {"prompt": text(rng, 16000), "echo": True, "logprobs": 20, "n": rng.choice((1, 8, 256))},
    ),
    "options": lambda rng: (
        COMPLETIONS,
        {"prompt": "hi", "n": 256, "stop": [f"{i}{text(rng, 1000)}" for i in range(64)], **LONG_REPLY}
        | {"logit_bias": dict.fromkeys(map(str, range(256)), 1), "frequency_penalty": 1},
    ),
    "long string": lambda rng: with_schema(rng, long_string(rng)),
    "properties": lambda rng: with_schema(
        rng,
        {"type": "object", "properties": {f"p{i}": long_string(rng) for i in range(rng.randint(400, 2000))}},
    ),
    "tools": lambda rng: (
        CHAT,
        {"messages": said("hi"), "max_tokens": 200, "tool_choice": rng.choice(("auto", "required"))}
        | {"tools": [{"type": "function", "function": tool(rng, i)} for i in range(rng.choice((200, 1024)))]},
    ),
    "embeddings": lambda rng: (
        "/v1/embeddings",
        {"input": [f"{i} {piece}" for piece in [text(rng, rng.choice((8, 7000)))] for i in range(2048)]},
    ),
    "tokenize": lambda rng: (
        "/tokenize",
        {"prompt": text(rng, 4 * MIB), "return_token_strs": rng.random() < 0.5},
    ),
    "detokenize": lambda rng: ("/detokenize", {"tokens": [rng.randrange(256)] * 2_000_000}),
    "count": lambda rng: ("/v1/messages/count_tokens", {"messages": said(text(rng, 4 * MIB - 100))}),
    "anthropic": lambda rng: ("/v1/messages", {"messages": said(text(rng, 16000)), "max_tokens": 16000}),
    "stored": lambda rng: ("/v1/responses", {"input": text(rng, 30000), "max_output_tokens": 16}),
    "items": lambda rng: ("/v1/responses", {"input": said(text(rng, 700)) * 10_000, "truncation": "auto"}),
}


def drawn(rng, kind):
    """The path, bytes and headers of one request."""
    path, body = KINDS[kind](rng)
    if path in (CHAT, COMPLETIONS, "/v1/messages", "/v1/responses"):
        body["stream"] = rng.random() < 0.4
    data, headers = json.dumps(body).encode(), {"Authorization": f"Bearer {rng.choice(KEYS)}"}
    if rng.random() < 0.25:
        return path, gzip.compress(data, 1), headers | {"Content-Encoding": "gzip"}
    return path, data, headers


async def send(http, request, patience_seconds, reads):
    """The status, or "left" if the client gave up first, and the end of the reply."""
    path, data, headers = request
    outcome, tail = "left", b""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience_seconds):
            async with http.stream("POST", path, content=data, headers=headers) as response:
                outcome = response.status_code
                if not reads:
                    await asyncio.sleep(patience_seconds)
                async for chunk in response.aiter_bytes():
                    tail = (tail + chunk)[-2000:]
    return outcome, tail.decode(errors="replace")


async def send_mix(url, rng, kinds, patience_seconds):
    """Each request is sent up to 6 times at once. Some clients leave early, and some never read."""
    mix = [(kind, each) for kind in kinds for each in [drawn(rng, kind)] * rng.choice((1, 1, 2, 6))]
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as http:
        sending = [
            send(http, request, patience_seconds * rng.choice((0.2, 1, 1, 1)), rng.random() < 0.85)
            for _, request in mix
        ]
        return [(kind, *each) for (kind, _), each in zip(mix, await asyncio.gather(*sending), strict=True)]


@contextlib.contextmanager
def watching(pid):
    """Yields a list that fills with the real memory of a process and its children."""
    sizes, done, front = [], threading.Event(), psutil.Process(pid)

    def watch():
        while not done.wait(0.02):
            with contextlib.suppress(psutil.Error):
                sizes.append(sum(each.memory_full_info().pss for each in (front, *front.children(True))))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """One layer, a long context and wide embeddings, so that only the host's memory counts."""
    shape = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 64, "head_dim": 32}
    return tiny.write_model(
        tmp_path_factory.mktemp("small"),
        template=TOOLS_TEMPLATE + tiny.TEMPLATE,
        max_position_embeddings=CONTEXT_TOKENS,
        **shape,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "rounds", "patience_seconds"),
    [(0, 1, 8), *(pytest.param(seed, 3, 20, marks=pytest.mark.slow) for seed in (1, 2))],
)
def test_the_largest_requests_stay_within_the_limit(tmp_path, small_model, seed, rounds, patience_seconds):
    rng, kinds, replies = random.Random(seed), list(KINDS), []
    flags = ("--memory-limit", LIMIT_BYTES, "--api-key", *KEYS)
    with running(tmp_path, "serve", small_model, *flags) as server, watching(server.process.pid) as sizes:
        client = server.client.with_options(api_key=KEYS[0])
        for _ in range(rounds):
            rng.shuffle(kinds)
            mixes = [kinds] if rounds == 1 else [kinds[:7], kinds[7:]]
            for mix in mixes:
                replies += asyncio.run(send_mix(server.url, rng, mix, patience_seconds))
            # A refusal while the others' memory is on its way back is in order, but /health must say so.
            wait_for(lambda: server.get("/health").is_success, "health")
            reply = client.completions.create(
                model="any", prompt="hi", max_tokens=2, logit_bias={"258": -100}
            )
            assert reply.usage.completion_tokens == 2
        status = client.get("/../status", cast_to=object)

    assert max(sizes) <= LIMIT_BYTES, f"{max(sizes) / MIB:.0f} MiB"
    assert [each for each in replies if each[1] not in (200, 400, 413, 503, "left")] == []
    assert [each for each in replies if "engine_failed" in each[2] or "log has the details" in each[2]] == []
    assert "Traceback" not in server.log
    assert status["models"][0]["restarts_total"] == 0
    outcomes = Counter(outcome for _, outcome, _ in replies)
    assert outcomes[200] >= rounds, outcomes
