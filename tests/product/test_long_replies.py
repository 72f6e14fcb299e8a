"""Replies without `max_tokens` on a real server whose memory, and not its model, sets the context.

tests/core/memory/test_front.py and tests/server/test_memory.py have quick versions.
"""

import asyncio
import contextlib
import json

import httpx
import pytest

from tests import tiny
from tests.product.support import running

pytestmark = pytest.mark.slow

SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
MODEL_TOKENS = 1 << 20
HI = {"model": "any", "messages": [{"role": "user", "content": "hi"}]}
CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("wide"), max_position_embeddings=MODEL_TOKENS, **SHAPE)
    flags = ("--memory-limit", "600MiB", "--swap-space", 0)
    with running(tmp_path_factory.mktemp("server"), "serve", model, *flags) as server:
        assert server.status()["max_model_len"] < MODEL_TOKENS
        yield server


@contextlib.asynccontextmanager
async def beside_endless_replies(server, count):
    """Yield a client, and a function that waits until every reply has so many events."""
    events = [0] * count

    async def read(index):
        async with http.stream("POST", CHAT, json=HI | {"stream": True, "ignore_eos": True}) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    assert "error" not in json.loads(line.removeprefix("data: ")), line
                    events[index] += 1

    async def reach(least):
        while min(events) < least:
            assert not [reader.result() for reader in readers if reader.done()]
            await asyncio.sleep(0.05)

    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=server.url, timeout=120, limits=limits, trust_env=False) as http:
        readers = [asyncio.create_task(read(index)) for index in range(count)]
        try:
            yield http, reach
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.gather(*readers, return_exceptions=True)


def test_an_agents_history_and_a_crowd_of_chats_are_served_beside_one(server):
    history = [{"role": role, "content": "x = f(y)\n" * 222} for role in ("user", "assistant")] * 250

    async def scenario():
        async with beside_endless_replies(server, 1) as (http, reach):
            await reach(100)
            replies = [await http.post(COUNT, json=HI | {"messages": history + HI["messages"]})]
            sending = (http.post(CHAT, json=HI | {"max_tokens": 60}) for _ in range(300))
            return replies + await asyncio.gather(*sending)

    assert [reply.text for reply in asyncio.run(scenario()) if reply.status_code != 200] == []


def test_a_full_batch_of_them_goes_on_and_leaves_room_for_a_newcomer(server):
    async def scenario():
        async with beside_endless_replies(server, 16) as (http, reach):
            for events in range(250, 2001, 250):
                await reach(events)
                replies = [await http.post(COUNT, json=HI), await http.get("/health")]
                assert [reply.status_code for reply in replies] == [200, 200]

    asyncio.run(scenario())
