import threading

import pytest

from tests.cli.chat.mock_endpoint import MockEndpoint
from tests.cli.chat.terminal import Terminal


@pytest.fixture
def endpoint():
    with MockEndpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def open_chat(endpoint, tmp_path):
    opened = []

    def start(home=tmp_path / "state" / "mlxserve"):
        opened.append(Terminal(endpoint.url, home, tmp_path))
        opened[-1].wait_for_prompt()
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.child.close(force=True)
