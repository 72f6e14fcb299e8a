import threading
from pathlib import Path

import pytest

from mlxserve.cli.bench import client
from tests.cli.bench.mock_server import MockServer


@pytest.fixture
def mock(monkeypatch):
    """On its clock, every request is sent at 0 and each event of the answer takes 10 ms."""
    local = threading.local()

    def clock():
        local.ticks = getattr(local, "ticks", -1) + 1
        return local.ticks / 100

    monkeypatch.setattr(client, "clock", clock)
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def benchmarks(monkeypatch):
    folder = Path(__file__).parents[3] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    return folder
