"""The `ps` command lists the running instances and their memory, as the ledger has them."""

import json
from dataclasses import asdict, dataclass

from mlxserve import system
from mlxserve.cli.table import table
from mlxserve.core.memory.ledger import Entry, Ledger, LedgerState
from mlxserve.core.memory.shares import share_of
from mlxserve.core.memory.tenant import limit_source
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import format_size
from mlxserve.launcher.home import home_folder

_HEADINGS = ("PID", "SERVER AND MODELS", "STATE", "FIXED", "KV POOL", "TOTAL")


@dataclass(frozen=True)
class RunningModel:
    name: str
    pid: int
    state: str
    fixed_bytes: int
    """Its process, weights and scratch."""
    pool_bytes: int


@dataclass(frozen=True)
class RunningServer:
    pid: int
    url: str | None
    """None if the ledger has its engines and not its front process."""
    state: str
    process_bytes: int
    used_bytes: int
    """With its models."""
    models: list[RunningModel]
    limit_bytes: int
    """Its own, from --gpu-memory-utilization; 0 if it has none."""


def read_ledger() -> LedgerState:
    return Ledger(home_folder(), system.is_stopped).read()


def servers_in(snapshot: LedgerState) -> list[RunningServer]:
    servers = []
    for pid in sorted({entry.server_pid for entry in snapshot.entries}):
        members = sorted((e for e in snapshot.entries if e.server_pid == pid), key=lambda entry: entry.pid)
        front = next((entry for entry in members if not entry.is_engine), None)
        models = [
            RunningModel(entry.name, entry.pid, _state(entry, snapshot), entry.fixed_bytes, entry.pool_bytes)
            for entry in members
            if entry.is_engine
        ]
        servers.append(
            RunningServer(
                pid=pid,
                url=front.name if front else None,
                state=_state(front, snapshot) if front else "unknown",
                process_bytes=front.held_bytes if front else 0,
                used_bytes=sum(entry.held_bytes for entry in members),
                models=models,
                limit_bytes=own.limit_bytes if (own := snapshot.of_server(pid)) else 0,
            )
        )
    return servers


def _state(entry: Entry, snapshot: LedgerState) -> str:
    if entry.id in snapshot.stopped:
        return "stopped"
    if entry.fixed_wanted_bytes > entry.fixed_bytes or (
        entry.since and not share_of(entry, snapshot).has_turn
    ):
        return "waiting for memory"
    if not entry.is_engine:
        return "running"
    return "busy" if entry.since else "idle"


def usage(snapshot: LedgerState) -> str:
    budget = f" of a budget of {format_size(snapshot.limit_bytes)}" if snapshot.limit_bytes else ""
    return f"{format_size(snapshot.used_bytes)}{budget}"


def print_instances(as_json: bool) -> None:
    snapshot = read_ledger()
    servers = servers_in(snapshot)
    if as_json:
        report = {
            "memory": {"limit_bytes": snapshot.limit_bytes, "used_bytes": snapshot.used_bytes},
            "servers": list(map(asdict, servers)),
            "unreadable_entries": len(snapshot.unreadable),
        }
        print(json.dumps(report, indent=2))
        return
    if servers:
        print(table([_HEADINGS, *(row for server in servers for row in _rows(server))]))
        print()
        if snapshot.limit_bytes:
            print(printable_line(f"The limit that all share is {limit_source(snapshot)}."))
        for server in servers:
            if server.limit_bytes:
                size = format_size(server.limit_bytes)
                print(f"Server {server.pid} may take {size} (--gpu-memory-utilization).")
        print(f"Together they hold {usage(snapshot)}.")
    if snapshot.unreadable:
        print(f"Not shown: {len(snapshot.unreadable)} running process(es) whose ledger entry is damaged.")
    elif not servers:
        print("No mlxserve instance is running.")


def _rows(server: RunningServer) -> list[tuple[str, ...]]:
    fixed, total = format_size(server.process_bytes), format_size(server.used_bytes)
    heading = (
        (server.url, server.state, fixed) if server.url else ("a worker, or a server that has ended", "", "")
    )
    rows: list[tuple[str, ...]] = [(str(server.pid), *heading, "", total)]
    for model in server.models:
        sizes = map(format_size, (model.fixed_bytes, model.pool_bytes))
        rows.append((str(model.pid), f"  {model.name}", model.state, *sizes, ""))
    return rows
