"""Works out where each rank runs, from the flags for several ranks and MLX's hostfile."""

import ipaddress
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from mlxserve.checkpoint.files import read_text
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import DEFAULT_PORT, Host, RankBackend, RankSettings

_EXAMPLE = 'It looks like [{"ssh": "mac1", "ips": ["10.0.0.1"]}, {"ssh": "mac2", "ips": ["10.0.0.2"]}].'
_HOST_NAME = re.compile(r"\w[\w.@:%-]*")
_ADDRESS = re.compile(r"(\w[\w.-]*)(?::([0-9]{1,5}))?")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=([^\0]*)")


def rank_settings(
    size: int | None, hostfile: Path | None, expert_parallel: bool, by_hand: bool, address: str | None
) -> RankSettings | None:
    """Return where the ranks run, or None for one rank."""
    ranks = read_hostfile(hostfile) if hostfile else RankSettings((Host(),) * (size or 1))
    if size not in (None, ranks.size):
        raise UserError(
            f"--tensor-parallel-size is {size}, and {hostfile} has {ranks.size} hosts. Leave the flag out, "
            "or list a host once for each of its ranks."
        )
    if ranks.size > 1:
        host, port = ranks.hosts[0].ips[0], DEFAULT_PORT if by_hand else 0
        where = parse_address(address, "--rank-address", port) if address else (host, port)
        return replace(
            ranks,
            expert_parallel=expert_parallel,
            by_hand=by_hand,
            address=where,
            address_is_given=bool(address),
        )
    given = {
        "--enable-expert-parallel": expert_parallel,
        "--wait-for-workers": by_hand,
        "--rank-address": address,
    }
    if flag := next((flag for flag, value in given.items() if value), None):
        raise UserError(
            f"{flag} needs several ranks. Add --tensor-parallel-size 2, or a --hostfile with two hosts."
        )
    return None


def parse_address(text: str, what: str, usual_port: int = DEFAULT_PORT) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or (match[2] and not 0 < int(match[2]) < 2**16) or match[1] == "0.0.0.0":
        raise UserError(
            f"{what} is {text!r}. Write one address of rank 0, such as 10.0.0.1 or 10.0.0.1:{DEFAULT_PORT}."
        )
    return match[1], int(match[2] or usual_port)


def read_hostfile(path: Path) -> RankSettings:
    text = read_text(path)
    try:
        return _parse(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. {_EXAMPLE}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _parse(document: Any) -> RankSettings:
    fields = document if isinstance(document, dict) else {"hosts": document}
    entries, backend, variables = (
        fields.get("hosts"),
        fields.get("backend") or "ring",
        fields.get("envs") or [],
    )
    if not isinstance(entries, list) or not entries or not all(isinstance(each, dict) for each in entries):
        raise UserError(f"it lists no hosts. {_EXAMPLE}")
    backend = cast(RankBackend, backend)
    if backend not in get_args(RankBackend):
        raise UserError(f'"backend" is {backend!r}. Choose one of {", ".join(get_args(RankBackend))}.')
    matches = (
        [_VARIABLE.fullmatch(str(each)) for each in variables] if isinstance(variables, list) else [None]
    )
    if not all(matches):
        raise UserError('"envs" must be a list such as ["MLX_RING_VERBOSE=1"].')
    hosts = tuple(_host(entry, rank) for rank, entry in enumerate(entries))
    if backend == "ring":
        if not all(len(host.ips) == len(hosts[0].ips) > 0 for host in hosts):
            raise UserError(f'a ring needs "ips" for every host, and as many for each. {_EXAMPLE}')
    else:
        _check_rdma(hosts, is_ring=backend == "jaccl-ring")
    return RankSettings(hosts, backend=backend, environment=tuple((m[1], m[2]) for m in matches if m))


def _host(entry: dict[str, Any], rank: int) -> Host:
    name, ips, rdma = entry.get("ssh"), entry.get("ips") or [], entry.get("rdma") or []
    if not isinstance(name, str) or not _HOST_NAME.fullmatch(name):
        raise UserError(f'"ssh" of rank {rank} is {name!r}, not the name of a host. {_EXAMPLE}')
    if not isinstance(ips, list) or not all(map(_is_address, ips)):
        raise UserError(f'"ips" of {name} is {ips!r}. List IPv4 addresses, as in ["10.0.0.2"].')
    devices: list[Any] = (
        [tuple(each) if isinstance(each, list) else each for each in rdma] if isinstance(rdma, list) else [0]
    )
    names = [
        name for each in devices if each is not None for name in (each if isinstance(each, tuple) else [each])
    ]
    if not all(isinstance(each, str) for each in names):
        raise UserError(f'"rdma" of {name} must list devices, as in [null, "rdma_en2"].')
    return Host(name, tuple(ips), tuple(devices))


def _is_address(ip: object) -> bool:
    try:
        return isinstance(ip, str) and not ipaddress.IPv4Address(ip).is_unspecified
    except ValueError:
        return False


def _check_rdma(hosts: tuple[Host, ...], is_ring: bool) -> None:
    remedy = "`mlx.distributed_config` writes such a file."
    if not hosts[0].ips:
        raise UserError(f'JACCL needs "ips" for the first host. {remedy}')
    size = len(hosts)
    for rank, host in enumerate(hosts):
        if len(host.rdma) != size or host.rdma[rank] is not None:
            raise UserError(f'"rdma" of {host.name} must have {size} entries, with null for itself. {remedy}')
        reached = {(rank - 1) % size, (rank + 1) % size} if is_ring else set(range(size))
        if lacking := [other for other in sorted(reached - {rank}) if not host.rdma[other]]:
            raise UserError(f"no RDMA device leads from {host.name} to {hosts[lacking[0]].name}. {remedy}")
