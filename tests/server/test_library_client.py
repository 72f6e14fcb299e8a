"""The Python API's threads and batches, against the real app with a scripted engine."""

import asyncio
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import mlxserve
from mlxserve import library
from mlxserve.core.errors import EngineUnavailableError, RequestFailedError
from mlxserve.launcher import child
from mlxserve.text.codec import TextCodec
from tests.server.support import serve, wait_for
from tests.text.support import ids, smollm_assets


@pytest.fixture(scope="module")
def served():
    with serve(codec := TextCodec(smollm_assets())) as endpoint:
        yield endpoint, codec


@pytest.fixture
def engine(served):
    """It answers with the number in the prompt, unless `special` has a script for that number."""
    endpoint, codec = served
    engine = endpoint.engine
    engine.reset()
    engine.special, digits = {}, {ids(codec.assets, digit)[0]: digit for digit in "0123456789"}

    def echo(request):
        tokens = [token for token in request.prompt if token in digits]
        script = engine.special.get("".join(map(digits.get, tokens)), lambda: None)
        return script() or [*tokens, max(codec.assets.stop_token_ids)]

    engine.script = echo
    yield engine
    wait_for(lambda: engine.running == 0)


@pytest.fixture
def server(served, engine, monkeypatch):
    announcer = f"print('Endpoint http://127.0.0.1:{served[0].port}/v1', flush=True); input()"
    monkeypatch.setattr(child, "COMMAND", (sys.executable, "-S", "-c", announcer))
    monkeypatch.setattr(library, "RETRY_AFTER_SECONDS", 0.01)
    with mlxserve.Server("any", timeout=30) as started:
        yield started


def numbers(count):
    return [str(number) for number in range(count)]


def test_256_threads_each_get_their_own_answer_on_a_connection_of_their_own(server, served, monkeypatch):
    connections, connect = [], library.httpx2.HTTPTransport.handle_request

    def noted(transport, request):
        connections.append(transport)
        return connect(transport, request)

    monkeypatch.setattr(library.httpx2.HTTPTransport, "handle_request", noted)
    with ThreadPoolExecutor(256) as threads:
        assert list(threads.map(server.generate, numbers(300))) == numbers(300)
    assert len(set(connections)) == 300


def test_a_stream_that_could_never_get_a_connection_is_refused_at_once(server, monkeypatch):
    monkeypatch.setattr(library, "_MAX_CONNECTIONS", 2)
    server._connections = library._ConnectionLimit()
    first, second, third = map(server.stream, ["11", "22", "33"])
    assert (next(first), next(second)) == ("1", "2")
    with pytest.raises(mlxserve.ServerError, match="2 streams are open"):
        next(third)
    first.close()
    assert server.generate("44") == "44"
    assert "".join(second) == "2"


def test_a_batch_keeps_its_order_and_a_bound_on_open_requests(server, engine, monkeypatch):
    monkeypatch.setattr(library, "_BATCH_THREADS", 4)
    generate, open_now, most = engine.generate, set(), []

    async def together(request, *rest):
        open_now.add(id(request))
        most.append(len(open_now))
        while max(most) < 4:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.02 * (len(most) % 3))
        open_now.remove(id(request))
        async for output in generate(request, *rest):
            yield output

    monkeypatch.setattr(engine, "generate", together)
    conversations = [*numbers(19), [{"role": "user", "content": "19"}]]
    assert server.generate_batch(conversations) == numbers(20)
    assert max(most) == 4
    assert server.generate_batch([]) == []


def test_a_batch_waits_while_the_server_is_full(server, engine):
    full = EngineUnavailableError("The queue is full.")
    before, within = [[full]] * 3, [[ids(engine.assets, "No")[0], full]]
    engine.special = {"1": lambda: before and before.pop(), "2": lambda: within and within.pop()}
    assert server.generate_batch(numbers(4)) == numbers(4)
    assert len(engine.requests) == 4 + 3 + 1


def test_a_batch_does_not_wait_for_ever(server, engine, monkeypatch):
    engine.trouble = "The model could not be loaded."
    with pytest.raises(mlxserve.ServerError, match=r"3 of 3 .* could not be loaded"):
        server.generate_batch(numbers(3))
    engine.trouble, engine.queue_limit = None, 0
    run = library._Batch.run
    monkeypatch.setattr(library._Batch, "run", lambda batch, timeout: run(batch, 0.1))
    with pytest.raises(mlxserve.ServerError, match="queue is full"):
        server.generate_batch(numbers(3))


def test_a_failed_item_loses_no_other_answer(server, engine):
    engine.special = {"2": lambda: [RequestFailedError("It broke.")]}
    with pytest.raises(mlxserve.ServerError, match=r"2 of 5 .* index 1: .*maximum context") as failure:
        server.generate_batch(["0", "word " * 300, "2", "3", "4"])
    assert failure.value.answers == ["0", None, None, "3", "4"]
    assert list(failure.value.errors) == [1, 2]
    assert "It broke" in str(failure.value.errors[2])


def test_an_interrupted_batch_keeps_its_answers_and_stops_the_model(server, engine, monkeypatch):
    monkeypatch.setattr(library, "_BATCH_THREADS", 1)
    generate, sent = engine.generate, []

    async def slowly(request, *rest):
        async for output in generate(request, *rest):
            yield output
            if len(engine.requests) == 3:
                sent.append(output)
                if len(sent) == 1:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.sleep(0.05)

    monkeypatch.setattr(engine, "generate", slowly)
    engine.special = {"2": lambda: ids(engine.assets, " word") * 150}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as interrupt:
            server.generate_batch(numbers(5))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert interrupt.value.answers == ["0", "1", None, None, None]
    wait_for(lambda: engine.running == 0)
    assert (len(engine.requests), len(sent) < 150) == (3, True)


@pytest.mark.parametrize(
    ("fields", "said"),
    [({"max_token": 5}, "Did you mean max_tokens?"), ({"qqq": 1}, "qqq"), ({"n": 2}, "For n")],
)
def test_an_unknown_keyword_is_an_error_before_any_request(server, engine, fields, said):
    for call, argument in ((server.generate, "1"), (server.stream, "1"), (server.generate_batch, [])):
        with pytest.raises(mlxserve.ServerError, match=re.escape(said)):
            call(argument, **fields)
    with pytest.raises(mlxserve.ServerError, match="takes a list"):
        server.generate_batch("12")
    assert engine.requests == []
    assert server.generate("1", model="m", user="u", think=False, num_predict=9, options={"top_k": 1}) == "1"
