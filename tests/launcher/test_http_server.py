import functools
import socket

import pytest

from mlxserve.core.errors import UserError
from mlxserve.launcher.http_server import listen


@pytest.fixture
def as_on_macos(monkeypatch):
    """With SO_REUSEPORT, Linux too lets one address bind beside a wildcard."""
    monkeypatch.setattr(socket, "create_server", functools.partial(socket.create_server, reuse_port=True))


@pytest.mark.parametrize(
    ("theirs", "ours"), [("0.0.0.0", "127.0.0.1"), ("::", "127.0.0.1"), ("127.0.0.1", "0.0.0.0")]
)
def test_a_port_that_is_held_on_an_overlapping_address_is_in_use(theirs, ours, as_on_macos):
    if theirs == "::" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    options = {"family": socket.AF_INET6, "dualstack_ipv6": True} if theirs == "::" else {}
    with socket.create_server((theirs, 0), **options) as other:
        port = other.getsockname()[1]
        with pytest.raises(UserError, match=f"Port {port} is in use"):
            listen(ours, port)


def test_a_restart_takes_the_port_back_while_old_connections_linger():
    with listen("127.0.0.1", 0) as first, socket.create_connection(address := first.getsockname()) as client:
        first.accept()[0].close()
        assert client.recv(1) == b""
    with listen(*address) as second:
        assert second.getsockname() == address
