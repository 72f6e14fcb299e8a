"""When a model's codec is in memory, and which version of its files a request gets."""

import contextlib
import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mlxserve.core.units import MIB
from mlxserve.server import tokenizers
from mlxserve.server.model import ServedModel
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, MODEL, STALL, ScriptedEngine, serve, wait_for

CODEC_BYTES = 100 * MIB
CHAT = "/v1/chat/completions"


@pytest.fixture
def lazy(api, monkeypatch):
    """Starts a server with on-demand models `a` and `b`, beside the pinned one."""
    pinned = next(iter(api.app.state.models)).make_codec()
    monkeypatch.setattr(tokenizers, "_SWEEP_SECONDS", 0.01)
    seen = SimpleNamespace(codecs=[], booked=[], engines={}, while_reading=lambda: None)

    def make_codec():
        seen.booked.append(seen.api.app.state.request_memory.held_bytes)
        seen.while_reading()
        assets = copy.copy(pinned.assets)
        codec = TextCodec(assets)
        seen.codecs.append((weakref.ref(codec), weakref.ref(assets)))
        return codec

    def start(room_bytes=200 * MIB):
        for name in "ab":
            engine = seen.engines[name] = ScriptedEngine(pinned.assets)
            engine.on_demand, engine.state = True, "unloaded"
        others = [
            ServedModel(name, engine, make_codec, pinned.defaults, lambda: CODEC_BYTES)
            for name, engine in seen.engines.items()
        ]
        seen.api = stack.enter_context(serve(pinned, others, room_bytes=room_bytes))
        return seen

    seen.alive = lambda: sum(any(each() for each in parts) for parts in seen.codecs)
    seen.chat = lambda name, **fields: seen.api.http.post(
        CHAT, json={"model": name, "messages": HELLO} | fields
    )
    with contextlib.ExitStack() as stack:
        yield start


def test_a_codec_is_booked_before_it_is_read_and_goes_with_its_engine(lazy):
    lazy = lazy()
    lazy.engines["a"].state = "ready"
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    assert lazy.chat("a", tools=[tool], logprobs=True, stream=True).status_code == 200
    assert lazy.api.http.post("/v1/responses", json={"model": "a", "input": "Hi"}).status_code == 200
    assert (lazy.alive(), len(lazy.booked)) == (1, 1)
    assert lazy.booked[0] >= CODEC_BYTES
    lazy.engines["a"].state = "unloaded"
    wait_for(lambda: not lazy.alive())
    assert lazy.api.app.state.request_memory.held_bytes < MIB


def test_the_codec_of_an_unloaded_model_stays_only_for_open_requests(lazy, monkeypatch):
    monkeypatch.setattr(tokenizers, "IDLE_SECONDS", 0.05)
    lazy = lazy()
    lazy.engines["a"].script = lambda request: [STALL]
    assert lazy.api.http.post("/tokenize", json={"model": "b", "prompt": "Hi"}).status_code == 200
    with lazy.api.connect(CHAT, {"model": "a", "messages": HELLO}):
        wait_for(lambda: lazy.engines["a"].running and lazy.codecs[0][0]() is None)
        assert lazy.alive() == 1
    wait_for(lambda: not lazy.alive())


def test_a_codec_that_cannot_fit_is_refused_unread(lazy):
    lazy = lazy(CODEC_BYTES // 2)
    response = lazy.chat("a")
    assert (response.status_code, lazy.booked) == (503, [])
    assert "tokenizer does not fit" in response.text
    assert "--memory-limit" in response.text


def test_a_slow_read_holds_up_no_other_model_and_serves_all_who_wait(lazy):
    lazy, may_end = lazy(), threading.Event()
    lazy.while_reading = lambda: may_end.wait(20)
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(lazy.chat, "a") for _ in range(8)]
        wait_for(lambda: lazy.booked)
        assert (lazy.chat(MODEL).status_code, lazy.api.http.get("/health").status_code) == (200, 200)
        assert not any(each.done() for each in waiting)
        may_end.set()
        assert [each.result().status_code for each in waiting] == [200] * 8
    assert len(lazy.codecs) == 1


def test_a_codec_waits_while_another_model_waits_to_load_and_not_past_its_client(lazy):
    lazy = lazy()
    lazy.engines["a"].script = lambda request: [STALL]
    reading = lazy.api.app.state.tokenizers._reading
    with lazy.api.connect(CHAT, {"model": "a", "messages": HELLO}), ThreadPoolExecutor() as pool:
        wait_for(lambda: lazy.engines["a"].running)
        lazy.engines["b"].queue_seconds = 3600
        with lazy.api.connect(CHAT, {"model": "b", "messages": HELLO}):
            wait_for(lambda: reading)
        wait_for(lambda: not reading)
        lazy.engines["b"].queue_seconds = 0.2
        assert "--queue-timeout" in lazy.chat("b").text
        lazy.engines["b"].queue_seconds = 3600
        waiting = pool.submit(lazy.chat, "b")
        assert len(lazy.codecs) == 1
        lazy.engines["a"].state = "ready"
        assert waiting.result().status_code == 200


def test_files_that_change_during_the_read_give_no_codec(lazy):
    lazy = lazy()
    lazy.while_reading = lambda: setattr(lazy.engines["a"], "files", ("new",))
    assert "changed while they were read" in lazy.chat("a").text
    assert lazy.engines["a"].requests == []
    assert lazy.chat("a").status_code == 200


def test_tokens_of_the_old_files_never_reach_the_engine_of_the_new(lazy, monkeypatch):
    def replacing(*arguments):
        lazy.engines["a"].files = ("new",)
        return prompt(*arguments)

    lazy, prompt = lazy(), TextCodec.prompt
    monkeypatch.setattr(TextCodec, "prompt", replacing)
    response = lazy.chat("a")
    assert (response.status_code, lazy.engines["a"].requests) == (503, [])
    assert "files were replaced" in response.text
    assert lazy.chat("a").status_code == 200
    wait_for(lambda: (len(lazy.codecs), lazy.alive()) == (2, 1))
