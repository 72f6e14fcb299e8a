import asyncio
import logging
import random

import pytest

from mlxserve.core.request import Request
from mlxserve.server.memory import FixedRoom, RequestMemory
from mlxserve.server.monitoring.cache_misses import CacheMisses, mark_of
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.template import Conversation
from tests.text.support import smollm_assets


def words(seed, count=300):
    return " ".join(random.Random(seed).choices(["red", "green", "blue", "secret", "tall", "small"], k=count))


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def note(misses, memory, codec, tokens, messages=(), cached_tokens=0, salt=""):
    async def noted():
        request, marks = Request(tokens, 1, cache_salt=salt), list(map(mark_of, messages))
        if explaining := misses.note(memory, codec.vocabulary, request, marks, cached_tokens):
            await explaining

    asyncio.run(noted())


@pytest.fixture
def log_of(caplog):
    """What is logged for the last of some conversations, if the cache kept all that it could, or nothing."""
    codec, misses, memory = TextCodec(smollm_assets()), CacheMisses("m"), RequestMemory(FixedRoom())

    def run(first, second, kept=True, salt=""):
        old, new = (codec.encode(codec.prompt(Conversation(each)), False) for each in (first, second))
        common = next(
            (at for at, pair in enumerate(zip(old, new, strict=False)) if len(set(pair)) > 1), len(old)
        )
        with caplog.at_level(logging.INFO):
            note(misses, memory, codec, old, first)
            note(misses, memory, codec, new, second, common // 16 * 16 * kept, salt)
        assert "secret" not in caplog.text
        return " ".join(caplog.messages), common

    return run


def test_a_timestamp_at_the_top_is_found(log_of):
    log, common = log_of(chat(f"It is 10:01. {words(0)}", "Hi"), chat(f"It is 10:02. {words(0)}", "Hi"))
    assert f"diverged from an earlier one at token {common}, in message 1 of 2 (system)" in log


def test_an_edited_message_is_found(log_of):
    log, common = log_of(chat(words(0), "Hi", "Hello", words(1)), chat(words(0), "Hi", "Howdy", words(1)))
    assert f"at token {common}, in message 3 of 4 (assistant)" in log


def test_an_eviction_is_not_blamed_on_the_client(log_of):
    log, _ = log_of(chat(words(0), "Hi"), chat(words(0), "Hi", "Hello", "More"), kept=False)
    assert "only 0 were still in memory" in log


def test_prompts_with_another_salt_are_not_compared(log_of):
    assert log_of(chat(words(0), "Hi"), chat(words(0), "Hi"), kept=False, salt="other")[0] == ""


@pytest.mark.parametrize(
    "second",
    [chat(words(0), "Hi", "Hello", words(1)), chat(words(2), "Hi")],
    ids=["next turn", "another conversation"],
)
def test_nothing_is_said_where_nothing_was_lost(log_of, second):
    assert log_of(chat(words(0), "Hi"), second)[0] == ""


def test_remembered_prompts_are_bounded_and_booked():
    codec, misses, room = TextCodec(smollm_assets()), CacheMisses("m"), FixedRoom()
    memory = RequestMemory(room)
    for token in range(16):
        note(misses, memory, codec, [token] * 200_000)
    assert memory.held_bytes == 2 * 200_000 * 4
    room.size_bytes = 0
    note(misses, memory, codec, [99] * 100_000)
    assert (memory.held_bytes, misses._prompts) == (0, [])
