"""Chooses the address of rank 0 at which each other rank joins.

MLX's generator gives each Thunderbolt cable a subnet of two addresses, and lists for each host only its end
of one cable. So in a ring of three or more, only the last rank can reach the first host's listed address.
"""

import re
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv4Interface

import psutil

from mlxserve.core.errors import UserError
from mlxserve.core.ranks import FIRST_MACOS_WITH_LOCAL_NETWORK, LOCAL_NETWORK_REMEDY, RankSettings
from mlxserve.system import macos_version

_CABLE_PREFIX_BITS = 30
# The words of ssh and Python, and those of MLX, whose retries can overwrite the number 65 with another.
_UNREACHABLE = re.compile(r"No route to host|Couldn't connect")


def own_interfaces() -> list[IPv4Interface]:
    return [
        IPv4Interface(f"{each.address}/{each.netmask or 32}")
        for addresses in psutil.net_if_addrs().values()
        for each in addresses
        if each.family == socket.AF_INET
    ]


def join_address(
    ranks: RankSettings, rank: int, interfaces: Sequence[IPv4Interface], ssh_source: Callable[[int], str]
) -> str:
    """Returns an address of this machine that the rank can reach.

    `ssh_source` gives the address from which that rank's host sees our ssh come.
    """
    first = ranks.address[0]
    closes_ring = ranks.backend == "ring" and rank == ranks.size - 1  # MLX has it connect there too
    if ranks.address_is_given or closes_ring or rank in ranks.beside(0):
        return first
    theirs = [IPv4Address(ip) for ip in ranks.hosts[rank].ips]
    shared = [str(each.ip) for each in interfaces if any(ip in each.network for ip in theirs)]
    if shared:
        return first if first in shared else shared[0]
    prefix_bits = {str(each.ip): each.network.prefixlen for each in interfaces}
    if prefix_bits.get(first) != _CABLE_PREFIX_BITS:  # a router may lead to it
        return first
    if not ranks.by_hand and (source := ssh_source(rank)) in prefix_bits:
        return source
    raise UserError(
        f"No cable leads from this machine to {ranks.label(rank)}. Give --rank-address an address of this "
        "machine that every host can reach, such as that of its Ethernet port."
    )


def local_network_advice(error: str) -> str:
    """Returns a sentence to append if macOS may have caused this failure to connect, or else nothing."""
    is_guarded = (macos_version() or 0) >= FIRST_MACOS_WITH_LOCAL_NETWORK
    return f" {LOCAL_NETWORK_REMEDY}" if is_guarded and _UNREACHABLE.search(error) else ""
