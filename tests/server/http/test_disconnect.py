import itertools
import threading
from dataclasses import replace

import pytest

from mlxserve.text.codec import TextCodec
from tests.server.support import HELLO, INFO, STALL, wait_for

SCRIPTS = {
    "queued": lambda request: [STALL],
    "between tokens": lambda request: [500, 500, STALL],
    "decoding": lambda request: itertools.repeat(500),
}


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", SCRIPTS)
def test_a_closed_socket_closes_every_generator(api, phase, stream, n):
    api.engine.script = SCRIPTS[phase]
    api.engine.info = replace(INFO, max_model_len=10**9)
    with api.connect("/v1/chat/completions", {"messages": HELLO, "stream": stream, "n": n}):
        wait_for(lambda: api.engine.running == n)
    wait_for(lambda: api.engine.running == 0)


def test_other_requests_go_on_when_one_leaves_or_is_refused(api):
    api.engine.script = SCRIPTS["queued"]
    with api.connect("/v1/completions", {"prompt": "stays"}):
        with api.connect("/v1/completions", {"prompt": "leaves"}):
            wait_for(lambda: api.engine.running == 2)
        wait_for(lambda: api.engine.running == 1)
        api.connect("/v1/completions", {"prompt": "leaves while sending"}, missing_bytes=5).close()
        assert api.http.post("/v1/completions", json={}).status_code == 400
        assert (api.engine.running, len(api.engine.requests)) == (1, 2)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize("method", ["prompt", "encode_packed"])
def test_slow_text_work_leaves_the_server_responsive(api, monkeypatch, path, method):
    entered, release, real = threading.Event(), threading.Event(), getattr(TextCodec, method)

    def slow(*arguments):
        entered.set()
        release.wait(10)
        return real(*arguments)

    monkeypatch.setattr(TextCodec, method, slow)
    with api.connect(path, {"messages": HELLO}) as connection:
        assert entered.wait(10)
        assert api.http.get("/health", timeout=5).status_code == 200
        release.set()
        assert connection.recv(12) == b"HTTP/1.1 200"
