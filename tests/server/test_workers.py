"""Heavy work in the front waits only for its own kind, goes round the keys, and ends with its client."""

import contextlib
import gzip
import json
import socket
import threading
from dataclasses import replace

import pytest

from mlxserve.core.units import MIB
from mlxserve.server import workers
from mlxserve.text import cancellation
from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, INFO, serve, wait_for
from tests.text.support import qwen_assets, template

CHAT = "/v1/chat/completions"
LARGE = " " * workers.LARGE_BYTES


class Renders:
    """Holds back each rendering that is named by a template variable, until it is let go."""

    def __init__(self, monkeypatch):
        self.begun, self.running, self.go, self.is_busy = [], [], threading.Event(), False
        render = TextCodec.prompt

        def held(codec, conversation):
            if name := conversation.variables.get("name"):
                self.begun.append(name)
                self.running.append(name)
                try:
                    while not self.go.wait(0 if self.is_busy else 0.01):
                        cancellation.check()
                finally:
                    self.running.remove(name)
            return render(codec, conversation)

        monkeypatch.setattr(TextCodec, "prompt", held)


@pytest.fixture
def renders(monkeypatch):
    held = Renders(monkeypatch)
    yield held
    held.go.set()


@pytest.fixture(scope="module")
def codec():
    return TextCodec(qwen_assets())


def named(name, **fields):
    return {"messages": HELLO, "chat_template_kwargs": {"name": name}} | fields


def send(server, body, path=CHAT, key="none", compress=False):
    data = gzip.compress(json.dumps(body).encode()) if compress else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    head += f"Authorization: Bearer {key}\r\nContent-Encoding: {'gzip' if compress else 'identity'}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(head.encode() + data)
    return connection


def waiting(server):
    """How many wait in each class."""
    return [
        sum(not turn.done() for turns in list(queue._waiting.values()) for turn in list(turns))
        for queue in server.app.state.workers.queues
    ]


def is_served(server):
    return server.chat().choices[0].message.content == "Hi there" and server.http.get("/health").is_success


@pytest.mark.parametrize("compress", [False, True])
def test_large_requests_wait_with_only_their_bodies_while_small_ones_pass(qwen, renders, compress):
    memory = qwen.app.state.request_memory
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(send(qwen, named("a", a=LARGE), compress=compress))]
        wait_for(lambda: renders.running)
        before_bytes = memory.held_bytes
        clients += [stack.enter_context(send(qwen, named("b", a=LARGE), compress=compress)) for _ in range(9)]
        wait_for(lambda: waiting(qwen) == [0, 0, 9, 0])
        assert 9 * MIB < memory.held_bytes - before_bytes < 9.1 * MIB
        assert is_served(qwen)
        assert renders.begun == ["a"]
        renders.go.set()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_turns_go_round_the_keys(codec, renders):
    with serve(codec, api_keys=("first", "second")) as server, contextlib.ExitStack() as stack:
        clients = []
        for count, key in enumerate(["first"] * 4 + ["second"] * 2):
            clients.append(stack.enter_context(send(server, named(key, a=LARGE), "/tokenize", key)))
            wait_for(lambda count=count: renders.running and waiting(server)[2] == count)
        renders.go.set()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
    assert renders.begun == ["first", "first", "second", "first", "second", "first"]


@pytest.mark.parametrize("path", [CHAT, "/tokenize", "/v1/messages", "/v1/messages/count_tokens"])
def test_work_is_dropped_when_its_client_leaves(qwen, renders, path):
    memory = qwen.app.state.request_memory
    with send(qwen, named("running", a=LARGE, max_tokens=1), path):
        wait_for(lambda: renders.running)
        with send(qwen, named("waiting", a=LARGE, max_tokens=1), path):
            wait_for(lambda: any(waiting(qwen)))
        wait_for(lambda: not any(waiting(qwen)))
    wait_for(lambda: not renders.running and memory.held_bytes == memory.room.lasting_bytes)
    assert qwen.http.post(CHAT, json={"messages": HELLO, "a": LARGE}).is_success
    assert renders.begun == ["running"]


def test_small_requests_that_prove_slow_move_up_and_make_way(codec, renders, monkeypatch):
    classes = [
        (size, 0.05 if tier < 3 else seconds, n) for tier, (size, seconds, n) in enumerate(workers.CLASSES)
    ]
    monkeypatch.setattr(workers, "CLASSES", classes)
    renders.is_busy = True
    with serve(codec) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(send(server, named("slow"))) for _ in range(4)]
        wait_for(lambda: waiting(server) == [0, 0, 0, 3] and len(renders.running) == 1)
        assert is_served(server)
        renders.go.set()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
        assert len(server.engine.requests) == 5


def test_a_quadratic_template_stops_when_its_client_leaves(monkeypatch):
    codec, outcomes, render = (
        TextCodec(replace(qwen_assets(), chat_template=template("gemma4"))),
        [],
        TextCodec.prompt,
    )

    def noted(*arguments):
        outcomes.append("begun")
        try:
            return render(*arguments)
        except cancellation.WorkCancelled:
            outcomes.append("cancelled")
            raise

    call = {"id": "1", "function": {"name": "read", "arguments": "{}"}}
    pair = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a"}]
    with serve(codec) as server:
        server.engine.info = replace(INFO, max_model_len=1 << 20)
        monkeypatch.setattr(TextCodec, "prompt", noted)
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(send(server, {"messages": [*HELLO, *pair * 2000]}))
            wait_for(lambda: outcomes and any(waiting(server)))
            monkeypatch.undo()
            assert is_served(server)
        wait_for(lambda: server.app.state.request_memory.held_bytes < MIB)
        assert len(server.engine.requests) == 1
    assert outcomes.count("begun") == outcomes.count("cancelled")


def test_continuations_are_classed_by_their_history(qwen, renders):
    qwen.engine.info = replace(INFO, max_model_len=1 << 20)
    first = qwen.sdk.responses.create(model="any", input="information " * (workers.SMALL_BYTES // 11))
    body = named("next", input="More", previous_response_id=first.id, store=False)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(send(qwen, body, "/v1/responses")) for _ in range(60)]
        wait_for(lambda: waiting(qwen) == [0, 58, 0, 0] and len(renders.running) == 2)
        assert is_served(qwen)
        renders.go.set()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
