import json

from mlxserve import system
from mlxserve.core.units import GIB, MIB


def test_nothing_running(command):
    assert command("ps").stdout == "No mlxserve instance is running.\n"
    assert json.loads(command("ps", "--json").stdout)["servers"] == []


def test_engines_are_grouped_under_their_servers(command, join, monkeypatch):
    monkeypatch.setattr(system, "is_stopped", lambda pid: pid == 21)
    name = "a\x1b[2J\n\u202e[red]\udc80"
    engine = {"is_engine": True, "fixed_bytes": GIB}
    join(pid=10, server_pid=10, name="http://127.0.0.1:8000", fixed_bytes=100 * MIB, limit_bytes=8 * GIB)
    admitted = {"floor_bytes": 2 * GIB, "promised_bytes": 2 * GIB, "since": 1.0}
    join(pid=31, server_pid=10, name=name, pool_bytes=GIB, **admitted, **engine)
    join(pid=32, server_pid=10, name="next", is_engine=True, fixed_wanted_bytes=GIB)
    join(pid=21, server_pid=20, name="orphan", **engine)
    join(pid=41, server_pid=40, name="dead", **engine).abandon()

    report = json.loads(command("ps", "--json").stdout)
    assert report["memory"] == {"limit_bytes": 8 * GIB, "used_bytes": 3 * GIB + 100 * MIB}
    assert [[(m["name"], m["state"]) for m in server["models"]] for server in report["servers"]] == [
        [(name, "busy"), ("next", "waiting for memory")],
        [("orphan", "stopped")],
    ]
    lines = command("ps").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:6]] == ["10", "31", "32", "20", "21"]
    assert all(line.isprintable() for line in lines)
    assert lines[1].endswith("2.10 GiB")
    assert lines[-1] == "Together they hold 3.10 GiB of a budget of 8.00 GiB."


def test_each_limit_is_shown_with_its_flag(command, join):
    join(pid=10, server_pid=10, name="http://one", limit_bytes=8 * GIB)
    join(pid=20, server_pid=20, name="http://two", server_limit_bytes=3 * GIB)
    assert "set by --memory-limit of http://one (pid 10)" in command("ps").stdout
    assert "Server 20 may take 3.00 GiB (--gpu-memory-utilization)" in command("ps").stdout
    assert [each["limit_bytes"] for each in json.loads(command("ps", "--json").stdout)["servers"]] == [
        0,
        3 * GIB,
    ]


def test_a_damaged_entry_is_owned_up_to(command, join, tmp_path):
    (tmp_path / "home" / "ledger" / f"{join(pid=1).id}.json").write_text("{")
    assert "1 running process(es) whose ledger entry is damaged" in command("ps").stdout
