import contextlib
import gc
import random
import re
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest

from mlxserve.core.memory.front import FixedRoom
from mlxserve.core.sequence import Sequence
from mlxserve.core.units import MIB
from mlxserve.server.memory import RequestMemory
from mlxserve.server.responses import store
from mlxserve.server.responses.store import CachedTokens
from mlxserve.text.codec import TextCodec
from tests.server.agents import prompt
from tests.server.support import INFO, serve
from tests.text.support import qwen_assets


@pytest.fixture(scope="module")
def codec():
    return TextCodec(qwen_assets())


def create(server, text="Hello", **fields):
    return server.sdk.responses.create(model="any", input=text, **fields)


def kept(server, responses):
    return [server.http.get(f"/v1/responses/{response.id}").status_code == 200 for response in responses]


def test_a_chain_outlives_its_start_and_drops_old_instructions(qwen):
    first = create(qwen, "One", instructions="Be brief.")
    *_, completed = create(qwen, "Two", previous_response_id=first.id, stream=True)
    assert qwen.sdk.responses.retrieve(completed.response.id) == completed.response
    qwen.sdk.responses.delete(first.id)
    create(qwen, "Three", previous_response_id=completed.response.id)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(qwen) == "Hi there<|im_end|>\n".join(map(turn.format, ["One", "Two", "Three"]))


def test_an_item_can_be_named_by_its_id(qwen):
    reference = {"type": "item_reference", "id": create(qwen).output[0].id}
    create(qwen, [reference, {"role": "user", "content": "More"}])
    assert "assistant\nHi there" in prompt(qwen)
    for lost in (reference["id"] + "0", "msg_from_before_a_restart"):
        create(qwen, [reference | {"id": lost}, {"role": "user", "content": "More"}])
        assert "assistant\n[A part of an earlier answer stood here" in prompt(qwen)


def test_what_was_deleted_or_never_stored_is_not_found(qwen):
    deleted, unstored = create(qwen), create(qwen, store=False)
    qwen.sdk.responses.delete(deleted.id)
    for response in (deleted, unstored):
        for method in (qwen.sdk.responses.retrieve, qwen.sdk.responses.delete):
            with pytest.raises(openai.NotFoundError, match=response.id):
                method(response.id)
        with pytest.raises(openai.BadRequestError, match=response.id) as refusal:
            create(qwen, previous_response_id=response.id)
        assert refusal.value.code == "previous_response_not_found"


def test_the_count_is_bounded_and_use_keeps_a_response(qwen, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_RESPONSES", 2)
    used, idle = create(qwen), create(qwen)
    assert kept(qwen, [used, idle, create(qwen, previous_response_id=used.id)]) == [True, False, True]


def test_the_bytes_are_bounded(qwen, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 250_000)
    responses = [create(qwen, metadata={"pad": "x" * size}) for size in (100_000, 100_000, 100_000, 300_000)]
    assert kept(qwen, responses) == [False, True, True, False]
    assert [response.store for response in responses] == [True, True, True, False]


def test_deleting_asks_the_engine_to_forget_what_no_other_response_holds(qwen):
    first = create(qwen, "One " * 40, extra_body={"cache_salt": "mine"})
    qwen.engine.cached_tokens = 48
    second = create(qwen, "Two " * 40, previous_response_id=first.id, extra_body={"cache_salt": "mine"})
    sequence = Sequence(0, qwen.engine.requests[-1], 256)
    keys = [sequence.key(index, 16) for index in range(len(sequence.tokens) // 16)]
    for response in (first, second):
        qwen.sdk.responses.delete(response.id)
    assert len(keys) > 4
    assert [len(forgotten.intersection(keys)) for forgotten in qwen.engine.forgotten] == [0, len(keys)]


@pytest.mark.parametrize(
    ("chars", "links"), [(40_000, 14), pytest.param(400_000, 190, marks=pytest.mark.slow)]
)
def test_a_link_stores_only_what_it_adds(codec, monkeypatch, chars, links):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 12 * chars)
    with serve(codec) as server:
        server.engine.info = replace(INFO, max_model_len=1 << 20)
        other, first = create(server), create(server, "word " * (chars // 5))
        last = first
        for number in range(links):
            last = create(server, f"Turn {number}", previous_response_id=last.id)
        assert kept(server, [other, first, last]) == [True] * 3
        assert prompt(server).count("Hi there") == links


def test_a_chain_stays_whole_when_all_but_its_newest_link_are_dropped(qwen, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_RESPONSES", 1)
    chain = [create(qwen, "Turn 0")]
    for number in range(1, 4):
        chain.append(create(qwen, f"Turn {number}", previous_response_id=chain[-1].id))
    assert kept(qwen, chain) == [False, False, False, True]
    assert re.findall(r"Turn (\d)", prompt(qwen)) == list("0123")


@pytest.fixture
def keys(codec):
    """One server, as each of two keys sees it."""
    with serve(codec, api_keys=("mine", "yours")) as server, contextlib.ExitStack() as stack:
        views = []
        for key in ("mine", "yours"):
            headers = {"Authorization": f"Bearer {key}"}
            http = stack.enter_context(
                httpx.Client(base_url=server.http.base_url, headers=headers, trust_env=False)
            )
            views.append(
                SimpleNamespace(http=http, sdk=server.sdk.with_options(api_key=key), engine=server.engine)
            )
        yield views


def test_another_key_finds_nothing_of_a_response(keys):
    mine, yours = keys
    response = create(mine, "Secret " * 40)
    sequence = Sequence(0, mine.engine.requests[-1], 256)
    assert [yours.http.request(m, f"/v1/responses/{response.id}").status_code for m in ("GET", "DELETE")] == [
        404
    ] * 2
    with pytest.raises(openai.BadRequestError, match="not found"):
        create(yours, previous_response_id=response.id)
    create(yours, [{"id": response.output[0].id}, {"role": "user", "content": "More"}])
    assert "Hi there" not in prompt(yours)
    create(yours, "Secret " * 40)
    mine.sdk.responses.delete(response.id)
    [forgotten] = mine.engine.forgotten
    assert {sequence.key(0, 16), sequence.key(1, 16)} <= forgotten


@pytest.mark.parametrize(("limit", "most"), [("MAX_STORED_RESPONSES", 4), ("MAX_STORED_BYTES", 450_000)])
def test_a_flood_drops_only_its_own_keys_responses(keys, monkeypatch, limit, most):
    monkeypatch.setattr(store, limit, most)
    mine, yours = keys
    own = [create(mine, metadata={"pad": "x" * 100_000})]
    flood = [create(yours, metadata={"pad": "x" * 100_000}) for _ in range(6)]
    assert kept(mine, own) + kept(yours, flood) == [True, *[False] * 3, *[True] * 3]


def entry(rng, size_bytes, earlier=()):
    tokens = CachedTokens.of("model", "", 16, range(rng.randrange(2000)))
    items = (*earlier, rng.randbytes(size_bytes))
    return store.StoredResponse(rng.randbytes(100), items, {"id": rng.randbytes(rng.randrange(2))}, tokens)


def test_the_store_reserves_what_it_holds_and_gives_it_all_back():
    rng, memory = random.Random(0), RequestMemory(FixedRoom(2 * MIB))
    responses, names = store.ResponseStore(memory), []
    tracemalloc.start()
    try:
        for number in range(400):
            scope, earlier = rng.choice(names[-9:] or [("a", "")])
            items = found.items if (found := responses.get(scope, earlier)) and rng.random() < 0.8 else ()
            names.append((scope if items else rng.choice("ab"), str(number)))
            responses.put(*names[-1], entry(rng, rng.randrange(3000), items))
            if rng.random() < 0.2:
                responses.pop(*rng.choice(names))
        gc.collect()  # it empties Python's lists of free objects
        assert tracemalloc.get_traced_memory()[0] - 150 * len(names) < memory.held_bytes < 2 * MIB
    finally:
        tracemalloc.stop()
    assert 0 < sum(bool(responses.pop(*name)) for name in names) < 200
    assert memory.held_bytes == 0


def test_stored_responses_give_way_to_a_request(codec):
    with serve(codec, room_bytes=30 * MIB) as server:
        rng, responses = random.Random(0), server.app.state.responses
        assert all(responses.put("", str(number), entry(rng, MIB)) for number in range(16))
        assert server.http.post("/tokenize", json={"prompt": "a", "a": " " * (MIB // 2)}).status_code == 200
        assert [bool(responses.get("", name)) for name in ("0", "15")] == [False, True]
