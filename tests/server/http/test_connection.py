import contextlib
import errno
import os
import resource
import select
import socket

import pytest

from mlxserve.server.http import connection
from tests.server.support import HELLO, STALL, wait_for


def test_idle_connections_beyond_a_few_are_closed_and_busy_ones_stay(api, monkeypatch):
    def still_open():
        for each in select.select(clients, [], [], 0)[0]:
            if not each.recv(4096):
                clients.remove(each)
        return len(clients)

    monkeypatch.setattr(connection, "SURPLUS_IDLE_SECONDS", 0.2)
    api.engine.script = lambda request: [STALL]
    with contextlib.ExitStack() as stack:
        stack.enter_context(api.connect("/v1/chat/completions", {"messages": HELLO}))
        wait_for(lambda: api.engine.running)
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", api.port))) for _ in range(20)]
        clients += [stack.enter_context(api.connect("/tokenize", {"prompt": "Hi"})) for _ in range(30)]
        wait_for(lambda: still_open() <= connection.KEPT_IDLE_CONNECTIONS)
        assert still_open() > 0
        assert api.engine.running == 1


def test_the_last_descriptors_go_to_no_connection_which_waits_for_its_turn(monkeypatch):
    with (
        connection.Listener(fileno=socket.create_server(("127.0.0.1", 0)).detach()) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        os.close(lowest_free := os.dup(client.fileno()))
        with monkeypatch.context() as patch:
            patch.setattr(resource, "getrlimit", lambda kind: (lowest_free + 1,) * 2)
            with pytest.raises(OSError, match="open files") as failure:
                listener.accept()
        assert failure.value.errno == errno.EMFILE
        with pytest.raises(BlockingIOError):  # which ends asyncio's round of attempts
            listener.accept()
        accepted, address = listener.accept()
        accepted.close()
        assert address == client.getsockname()
