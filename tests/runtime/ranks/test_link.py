"""The control channel, on connections of the test's own."""

import pickle
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxserve.core.request import Request
from mlxserve.core.step import Chunk, Start, Step
from mlxserve.runtime.ranks import link, messages
from mlxserve.runtime.ranks import link as link_module
from mlxserve.runtime.ranks.link import Link, StrangerError
from mlxserve.runtime.ranks.messages import Heartbeat
from mlxserve.runtime.ranks.runner import run_of
from mlxserve.runtime.ranks.worker_group import StallWatch

SECRET = "sixteen or more characters"


@pytest.fixture
def sockets():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as worker,
        listener.accept()[0] as leader,
    ):
        yield leader, worker


def shake_hands(sockets, workers_secret=SECRET):
    with ThreadPoolExecutor() as pool:
        return pool.submit(Link, sockets[0], SECRET, True), pool.submit(
            Link, sockets[1], workers_secret, False
        )


@pytest.fixture
def links(sockets):
    return [each.result() for each in shake_hands(sockets)]


def test_both_sides_refuse_another_secret(sockets):
    for each in shake_hands(sockets, "some other long secret"):
        with pytest.raises(StrangerError, match="another secret"):
            each.result()


@pytest.mark.parametrize("damage", ["changed", "repeated"])
def test_a_frame_that_was_not_sent_so_is_refused(damage, sockets, links):
    leader, worker = links
    leader.send(messages.Grow(1, 2))
    frame = sockets[1].recv(1000)
    sockets[0].sendall(frame.replace(b":2}", b":9}") if damage == "changed" else frame + frame)
    with pytest.raises(StrangerError, match="changed on its way"):
        worker.receive()


@pytest.mark.parametrize(
    "body", [pickle.dumps(messages.Done()), b'Grow {"least_pages": "1", "most_pages": 2}']
)
def test_only_typed_json_is_read(body, links, monkeypatch):
    monkeypatch.setattr(link_module, "encode", lambda message: body)
    links[0].send(messages.Done())
    with pytest.raises(StrangerError, match="does not know"):
        links[1].receive()


def test_a_step_carries_no_tokens_and_nothing_of_its_depth():
    def sent(depth):
        start = Start(7, Request((4242,) * depth, 5), (4242,) * depth)
        return messages.encode(
            run_of(Step(99, (), (start,), (Chunk(7, depth, 1, (4242,), (3,), True, range(0)),)))
        )

    assert len(sent(9000)) == len(sent(1000)) < 80
    assert b"4242" not in sent(1000)


def test_silence_is_a_loss_and_heartbeats_are_not_silence(links, monkeypatch):
    monkeypatch.setattr(link, "BEAT_SECONDS", 0.02)
    endings = queue.SimpleQueue()
    leader = link.Peer(links[0], lambda: 5, endings.put, endings.put)
    links[1].send(Heartbeat(3, 1.0))
    links[1].send(messages.Done())
    assert leader.inbox.get(timeout=30) == messages.Done()
    assert leader.heartbeat == Heartbeat(3, 1.0)
    assert links[1].receive()[0].collectives == 5
    assert endings.empty()
    leader.timeout_seconds = 0.1
    assert "silent" in endings.get(timeout=30)
    leader.dismiss()


@pytest.mark.parametrize(
    ("collectives", "busy", "blamed"),
    [([9, 9, 8], [0, 0, 1], [2]), ([9, 9, 9], [1, 0, 1], [1]), ([9, 9, 9], [1, 1, 1], [0, 1, 2])],
    ids=["behind", "at rest while the others poll", "the link"],
)
def test_a_stall_is_laid_at_the_right_door(collectives, busy, blamed):
    watch = StallWatch()
    verdicts = [
        watch.check(1, True, 4, [Heartbeat(n, second * b) for n, b in zip(collectives, busy, strict=True)])
        for second in range(20)
    ]
    assert verdicts[10] == []
    assert verdicts[-1] == blamed


def test_idle_ranks_and_slow_steps_are_no_stall():
    watch = StallWatch()
    assert not any(watch.check(1, False, 0, [Heartbeat(0, 0)] * 2) for _ in range(100))
    assert not any(watch.check(1, True, 0, [Heartbeat(second // 10, 0)] * 2) for second in range(100))
    assert not any(watch.check(1, True, 1, [Heartbeat(0, 0)] * 2) for _ in range(30))


def test_a_gpu_gets_longer_for_a_step():
    watch = StallWatch(is_gpu=True)
    verdicts = [watch.check(1, True, 0, [Heartbeat(0, 0)] * 2) for _ in range(50)]
    assert (verdicts[40], verdicts[-1]) == ([], [0, 1])
