"""The `ps` command lists the running instances and their memory, as the ledger has them."""

import json
import sys
from dataclasses import asdict, dataclass, replace

from mlxserve.cli.servers import ask, own_servers, read_ledger
from mlxserve.cli.table import table
from mlxserve.core.errors import UserError
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.memory.shares import share_of
from mlxserve.core.memory.tenant import limit_source
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import format_size

_HEADINGS = ("PID", "SERVER AND MODELS", "STATE", "FIXED", "KV POOL", "TOTAL", "CAPABILITIES")
_ASK_SECONDS = 5


@dataclass(frozen=True)
class RunningModel:
    name: str
    pid: int
    state: str
    fixed_bytes: int
    """Its process, weights and scratch."""
    pool_bytes: int
    capabilities: tuple[str, ...] = ()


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


def _with_offered_models(server: RunningServer, api_key: str | None) -> RunningServer:
    """Add what only the server knows: each model's capabilities, and the models that have no engine."""
    assert server.url is not None
    try:
        status = ask(server.url, api_key, lambda endpoint: endpoint.call("/status", seconds=_ASK_SECONDS))
    except UserError as error:
        print(printable_line(f"Only its loaded models are shown, since {error}"), file=sys.stderr)
        return server
    offered = {
        each["name"]: (each["state"], tuple(each.get("capabilities", ()))) for each in status["models"]
    }
    loaded = [replace(each, capabilities=offered.pop(each.name, ("", ()))[1]) for each in server.models]
    others = [
        RunningModel(name, 0, state, 0, 0, capabilities) for name, (state, capabilities) in offered.items()
    ]
    return replace(server, models=loaded + others)


def usage(snapshot: LedgerState) -> str:
    budget = f" of a budget of {format_size(snapshot.limit_bytes)}" if snapshot.limit_bytes else ""
    return f"{format_size(snapshot.used_bytes)}{budget}"


def print_instances(as_json: bool, api_key: str | None = None) -> None:
    snapshot, own = read_ledger(), {each.pid for each in own_servers()}
    servers = [
        _with_offered_models(each, api_key) if each.pid in own and each.state != "stopped" else each
        for each in servers_in(snapshot)
    ]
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
    rows: list[tuple[str, ...]] = [(str(server.pid), *heading, "", total, "")]
    for model in server.models:
        sizes = (format_size(size) if model.pid else "" for size in (model.fixed_bytes, model.pool_bytes))
        rows.append(
            (str(model.pid or ""), f"  {model.name}", model.state, *sizes, "", ", ".join(model.capabilities))
        )
    return rows
