"""What an engine holds while the front process reads nothing."""

import socket
import tempfile
import tracemalloc

import pytest

from mlxserve.core import wire
from mlxserve.core.units import MIB
from mlxserve.runtime.process import Channel


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_backlog_takes_little_memory_and_arrives_in_order(has_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_disk else tmp_path / "absent"))
    ours, theirs = socket.socketpair()
    channel, decoder, levels = Channel(ours), wire.FrameReader(), []
    tracemalloc.start()
    try:
        for number in range(500):
            channel.send(wire.Log(number, "x" * 20_000))
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert (held_bytes < 2 * MIB) == has_disk
    assert not list(tmp_path.iterdir())
    channel.send(wire.Log(500, "last"))
    with ours, theirs:
        theirs.settimeout(30)
        while len(levels) < 501:
            channel.receive(0)
            levels += [message.level for message in decoder.feed(theirs.recv(MIB))]
    assert levels == list(range(501))
    assert not channel.is_backed_up
