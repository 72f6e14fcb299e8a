import openai
import pytest

from mlxserve.core.sequence import Sequence
from mlxserve.server.responses import store
from tests.server.agents import prompt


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
