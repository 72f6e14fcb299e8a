import json

import pytest
from mlx._distributed_utils.common import Host as MlxHost
from mlx._distributed_utils.common import Hostfile

from mlxserve.cli.flags import ServerFlags
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import Host
from mlxserve.runtime.ranks.forming import backend_setup
from mlxserve.runtime.ranks.messages import Connect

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
