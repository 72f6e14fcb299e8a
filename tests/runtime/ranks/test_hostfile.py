import argparse
import json
import os
import platform
import subprocess
from ipaddress import IPv4Interface

import mlx.core as mx
import pytest
from mlx._distributed_utils import config as generator
from mlx._distributed_utils.common import Host as MlxHost
from mlx._distributed_utils.common import Hostfile

from mlxserve.core.errors import UserError
from mlxserve.core.ranks import Host
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.runtime.ranks import launching
from mlxserve.runtime.ranks.addresses import join_address
from mlxserve.runtime.ranks.messages import Connect
from mlxserve.runtime.ranks.rendezvous import apply_environment, backend_setup, form

A, B = {"ssh": "a", "ips": ["10.0.0.1"]}, {"ssh": "me@b", "ips": ["10.0.0.2"]}


@pytest.fixture
def ranks(tmp_path):
    def read(document, **flags):
        text = document if isinstance(document, str) else json.dumps(document, indent=2)
        (tmp_path / "hosts.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return ServerFlags(hostfile=tmp_path / "hosts.json", **flags).ranks()

    return read


def test_a_plain_list_is_a_ring(ranks):
    ring = ranks([A, B], wait_for_workers=True)
    assert ring.hosts == (Host("a", ("10.0.0.1",)), Host("me@b", ("10.0.0.2",)))
    assert (ring.backend, ring.address) == ("ring", ("10.0.0.1", 29500))
    assert ranks([A, B], rank_address="192.168.1.5").address == ("192.168.1.5", 0)


@pytest.mark.parametrize("backend", ["jaccl", "jaccl-ring"])
def test_jaccl_as_mlx_writes_it(backend, ranks):
    devices = [[None, "rdma_en2"], [["rdma_en3", "rdma_en4"], None]]
    hosts = [MlxHost(0, "a", ["10.0.0.1"], devices[0]), MlxHost(1, "b", [], devices[1])]
    settings = ranks(Hostfile(hosts, backend, ["MLX_METAL_FAST_SYNCH=1"]).to_json())
    assert settings.environment == (("MLX_METAL_FAST_SYNCH", "1"),)
    variables, file_variable, contents = backend_setup(settings, 1, Connect((("10.0.0.1:5000",), ()), 0))
    assert (file_variable, json.loads(json.dumps(contents))) == ("MLX_IBV_DEVICES", devices)
    assert variables.pop("MLX_JACCL_RING", None) == ("1" if backend == "jaccl-ring" else None)
    assert variables == {"MLX_RANK": "1", "MLX_JACCL_COORDINATOR": "10.0.0.1:5000"}


@pytest.mark.parametrize(
    ("document", "flags", "message"),
    [
        ("a\nb", {}, "not valid JSON"),
        ({"hosts": []}, {}, "lists no hosts"),
        ([["10.0.0.1:5000"]], {}, "lists no hosts"),
        ([A, B | {"ssh": "-v"}], {}, "not the name of a host"),
        ([A, B | {"ips": ["b.local"]}], {}, "IPv4"),
        ([A | {"ips": ["0.0.0.0"]}, B], {}, "IPv4"),
        ([A, {"ssh": "b"}], {}, "for every host"),
        ({"hosts": [A, B], "backend": "nccl"}, {}, "Choose one of ring"),
        ({"hosts": [A, B], "envs": "A=1"}, {}, "must be a list"),
        ({"hosts": [A, B], "backend": "jaccl"}, {}, "must have 2 entries"),
        ({"hosts": [h | {"rdma": [None, None]} for h in (A, B)], "backend": "jaccl"}, {}, "from a to me@b"),
        ([A, B], {"tensor_parallel_size": 4}, "has 2 hosts"),
        ([A, B], {"rank_address": "a:99999"}, "one address of rank 0"),
        ([A], {"enable_expert_parallel": True}, "needs several ranks"),
    ],
)
def test_faults_are_named(document, flags, message, ranks):
    with pytest.raises(UserError, match=message):
        ranks(document, **flags)


ETHERNET = IPv4Interface("10.0.0.1/24")


@pytest.fixture
def generated_ring(tmp_path, monkeypatch):
    """The hostfile that MLX writes for Macs that are cabled in a ring, and each Mac's interfaces."""
    monkeypatch.setattr("builtins.input", lambda prompt: "")

    def generate(size, cables=1):
        hosts = [MlxHost(mac, f"mac{mac}", [], []) for mac in range(size)]
        sides = [(way, cable) for way in (1, -1) for cable in range(cables)]
        macs = [
            generator.ThunderboltHost(
                f"mac{mac}",
                [
                    generator.ThunderboltPort(
                        f"en{port}", (mac, way, cable), ((mac + way) % size, -way, cable)
                    )
                    for port, (way, cable) in enumerate(sides)
                ],
            )
            for mac in range(size)
        ]
        index = {port.uuid: (i, j) for i, mac in enumerate(macs) for j, port in enumerate(mac.ports)}
        ips = generator.IPConfigurator(hosts, macs, index)
        ring = generator.extract_rings(generator.make_connectivity_matrix(macs, index))[0]
        path = tmp_path / "generated.json"
        options = argparse.Namespace(verbose=False, env=[], auto_setup=False, output_hostfile=path)
        generator.configure_ring(options, hosts, ips, ring, [generator.SSHInfo(True, False)] * size)
        interfaces = {host.ssh_hostname: [] for host in hosts}
        for (mac, _), ends in ips.ips.items():
            interfaces[f"mac{mac}"] += [IPv4Interface(f"{ip}/30") for _, ip in ends]
        return path.read_text(), interfaces

    return generate


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("size", "cables"), [(2, 1), (3, 1), (3, 2)])
def test_each_rank_of_a_generated_ring_joins_over_its_own_cable(size, cables, by_hand, ranks, generated_ring):
    document, interfaces = generated_ring(size, cables)
    ring, ours = ranks(document, wait_for_workers=by_hand), [ETHERNET, *interfaces["mac0"]]
    for rank in range(1, size):
        address = join_address(ring, rank, ours, pytest.fail)
        [cable] = [each.network for each in ours if str(each.ip) == address]
        assert cable in [each.network for each in interfaces[ring.hosts[rank].name]]


def test_a_rank_with_no_cable_to_the_first_joins_where_ssh_came_from(ranks, generated_ring):
    document, interfaces = generated_ring(4)
    ours = [ETHERNET, *interfaces["mac0"]]
    assert join_address(ranks(document), 2, ours, lambda rank: "10.0.0.1") == "10.0.0.1"
    # Through a jump host, and with no ssh at all.
    for ring in (ranks(document), ranks(document, wait_for_workers=True)):
        with pytest.raises(UserError, match=r"rank 2 on mac2\. Give --rank-address"):
            join_address(ring, 2, ours, lambda rank: "10.0.0.99")
    chosen = ranks(document, rank_address="10.0.0.1")
    assert {join_address(chosen, rank, ours, pytest.fail) for rank in (1, 2, 3)} == {"10.0.0.1"}


def test_a_rank_behind_a_router_joins_at_the_first_address(ranks):
    ring = ranks([A, {"ssh": "c", "ips": ["10.9.0.2"]}, B])
    assert join_address(ring, 1, [ETHERNET], pytest.fail) == "10.0.0.1"


def test_ssh_tells_its_source_or_why_it_failed(ranks, monkeypatch):
    def answer(*result):
        monkeypatch.setattr(subprocess, "run", lambda words, **_: subprocess.CompletedProcess(words, *result))

    answer(0, "Welcome back\n10.0.0.1 50000 10.0.0.2 22\n", "")
    assert launching._ssh_source(ranks([A, B]), 1) == "10.0.0.1"
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.5", (), "arm64"))
    answer(255, "", "ssh: connect to host b port 22: No route to host\n")
    with pytest.raises(UserError, match=r"rank 1 on me@b: ssh: connect.*Local Network"):
        launching._ssh_source(ranks([A, B]), 1)


@pytest.mark.parametrize(
    ("backend", "macos", "error", "remedies"),
    [
        ("jaccl", "26.2", ValueError("[jaccl] Changing queue pair to RTR failed with errno 22"), ["bridge0"]),
        ("jaccl", "26.2", RuntimeError("[jaccl] Couldn't allocate protection domain"), ["bridge0"]),
        ("jaccl", "26.2", RuntimeError("[jaccl] Couldn't connect (error: 65)"), ["cables", "Local Network"]),
        ("ring", "15.0", RuntimeError("[ring] Couldn't connect (error: 65)"), ["cables", "Local Network"]),
        ("ring", "14.7", RuntimeError("[ring] Couldn't connect (error: 65)"), ["cables"]),
        ("ring", "15.0", RuntimeError("[ring] Accept failed (error: 4)"), ["cables"]),
    ],
)
def test_a_group_that_does_not_form_gets_its_remedy(backend, macos, error, remedies, ranks, monkeypatch):
    def init(**options):
        raise error

    monkeypatch.setattr(mx.distributed, "init", init)
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, (), "arm64"))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("signal.setitimer", lambda *_: None)
    hosts = [A | {"rdma": [None, "rdma_en2"]}, B | {"rdma": ["rdma_en2", None]}]
    with pytest.raises(UserError) as refusal:
        form(ranks({"hosts": hosts, "backend": backend}), 0, Connect((("10.0.0.1:5000",), ()), 0), True)
    assert str(error) in str(refusal.value)
    assert [word for word in ("bridge0", "cables", "Local Network") if word in str(refusal.value)] == remedies


@pytest.mark.parametrize(
    ("shell", "hostfile", "warns"), [("", "1", True), ("1", "", True), ("1", "0", False)]
)
def test_fast_synchronisation_is_warned_of(shell, hostfile, warns, ranks, monkeypatch, caplog):
    monkeypatch.setenv("MLX_METAL_FAST_SYNCH", shell)
    envs = [f"MLX_METAL_FAST_SYNCH={hostfile}"] if hostfile else []
    apply_environment(ranks({"hosts": [A, B], "envs": envs}))
    assert ("GPU stuck" in caplog.text) == warns
