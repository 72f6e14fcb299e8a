"""Opens listening sockets, and refuses a port that another program holds on an overlapping address."""

import errno
import os
import socket

_PROBE_SECONDS = 1


def open_listener(host: str, port: int, backlog: int | None = None) -> socket.socket:
    """Returns a listening socket. Raises OSError, with EADDRINUSE if the port is taken.

    A restart needs SO_REUSEADDR, but with it macOS lets 127.0.0.1 bind beside another program's wildcard
    address. Clients would then reach one program or the other, by the address that they chose.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port and _has_listener(family, (host, port)):
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    return socket.create_server((host, port), family=family, backlog=backlog)


def _has_listener(family: socket.AddressFamily, address: tuple[str, int]) -> bool:
    """A bind without SO_REUSEADDR also fails on closed connections, which only connecting tells apart."""
    with socket.socket(family) as probe:
        try:
            probe.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return False
    with socket.socket(family) as probe:
        probe.settimeout(_PROBE_SECONDS)
        return probe.connect_ex(address) == 0
