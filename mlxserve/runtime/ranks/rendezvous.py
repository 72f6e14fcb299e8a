"""Forms MLX's group from the ranks, as `mlx.launch` would have set it up."""

import json
import logging
import os
import re
import signal
import socket
import struct
import tempfile
import time

import mlx.core as mx
import numpy as np
import psutil

from mlxserve.core.errors import UserError
from mlxserve.core.ranks import RankSettings
from mlxserve.ops.collective import Collective
from mlxserve.runtime.ranks.addresses import local_network_advice
from mlxserve.runtime.ranks.messages import Connect

logger = logging.getLogger(__name__)

_FORMING_SECONDS = 15
_LONGEST_SLEEP = struct.pack("ll", 0, 1000)  # a timeval
# A rank that connects before its neighbour listens sleeps for a second.
_HEAD_START_SECONDS = 0.05
_FAST_SYNCH = "MLX_METAL_FAST_SYNCH"
_RDMA_REMEDY = (
    "On every Mac, check that `ibv_devices` lists the hostfile's devices, and run `sudo ifconfig bridge0 "
    "down`. Then run `mlx.distributed_config` again, since a restart undoes what it sets up. If that does "
    "not help, restart the Macs: failed starts can use up an RDMA device."
)


def apply_environment(ranks: RankSettings) -> None:
    """Sets the hostfile's variables, and warns of one that can hang the GPU."""
    os.environ.update(ranks.environment)
    if os.environ.get(_FAST_SYNCH, "") not in ("", "0"):
        logger.warning(
            "%s is set. MLX advises against it: a deadlock can leave the GPU stuck until a restart of the "
            'Mac. Remove it from the hostfile\'s "envs" and from the environment.',
            _FAST_SYNCH,
        )


def free_addresses(ranks: RankSettings, rank: int) -> tuple[str, ...]:
    """Returns the addresses, with free ports, at which this rank's back end can listen."""
    if ranks.backend != "ring" and not mx.distributed.is_available("jaccl"):
        raise UserError(
            "The hostfile asks for JACCL, which this machine lacks. It needs macOS 26.2 with RDMA over "
            'Thunderbolt enabled. Otherwise set "backend" to "ring".'
        )
    addresses = []
    for ip in ranks.hosts[rank].ips:
        try:
            with socket.create_server((ip, 0)) as probe:
                addresses.append(f"{ip}:{probe.getsockname()[1]}")
        except OSError:
            raise UserError(
                f"The hostfile gives {ranks.label(rank)} the address {ip}, which that machine does not have. "
                "Check the address and the cable, and start the server on the first host."
            ) from None
    return tuple(addresses)


def backend_setup(ranks: RankSettings, rank: int, order: Connect) -> tuple[dict[str, str], str, object]:
    """Returns MLX's variables, one more that names a file, and that file's contents."""
    variables = {"MLX_RANK": str(rank)}
    if ranks.backend == "ring":
        return variables, "MLX_HOSTFILE", order.addresses
    variables["MLX_JACCL_COORDINATOR"] = order.addresses[0][0]
    if ranks.backend == "jaccl-ring":
        variables["MLX_JACCL_RING"] = "1"
    return variables, "MLX_IBV_DEVICES", [host.rdma for host in ranks.hosts]


def form(ranks: RankSettings, rank: int, order: Connect, is_gpu: bool) -> Collective:
    variables, file_variable, contents = backend_setup(ranks, rank, order)
    if rank == ranks.size - 1:
        time.sleep(_HEAD_START_SECONDS)
    # MLX holds Python's lock while it waits, so no thread can end the wait. A signal interrupts it.
    signal.signal(signal.SIGALRM, lambda number, frame: None)
    signal.setitimer(signal.ITIMER_REAL, _FORMING_SECONDS, 1)
    try:
        with tempfile.NamedTemporaryFile("w", prefix="mlxserve-ranks-", suffix=".json") as file:
            json.dump(contents, file)
            file.flush()
            os.environ.update(variables | {file_variable: file.name})
            group = mx.distributed.init(strict=True, backend=ranks.backend.partition("-")[0])
        if ranks.backend == "ring" and not is_gpu:
            _sleep_while_waiting(order.addresses[rank])
        collective = Collective(group, is_ring=ranks.backend == "ring")
        # The back ends take whoever connects first, and only our ranks were told the nonce.
        nonces = collective.gather(np.array([order.nonce + rank], np.int64)).ravel().tolist()
        if nonces != list(range(order.nonce, order.nonce + ranks.size)):
            raise RuntimeError("something else connected to it")
    except (RuntimeError, ValueError) as error:  # JACCL raises the second when a queue pair does not connect
        raise UserError(
            f"MLX's {ranks.backend} did not form between {ranks.label(rank)} and its neighbours ({error}). "
            + _remedy(ranks, str(error))
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return collective


def _remedy(ranks: RankSettings, error: str) -> str:
    # JACCL's ranks first meet over TCP, and a failure there is not RDMA's.
    if ranks.backend != "ring" and not re.search(r"connect|Accept|socket", error):
        return _RDMA_REMEDY
    return f"Check the cables, the firewalls and the hostfile's addresses.{local_network_advice(error)}"


def _sleep_while_waiting(addresses: tuple[str, ...]) -> None:
    """The ring polls its sockets without a pause, on cores that a CPU's ranks need for the arithmetic.

    Where cores are scarce, a collective then takes a time slice. MLX treats a read that timed out as it
    does one that found nothing, so the sockets on which small collectives arrive can be made to block.
    """
    for each in psutil.Process().net_connections("tcp4"):
        if each.laddr and f"{each.laddr.ip}:{each.laddr.port}" in addresses:
            with socket.socket(fileno=os.dup(each.fd)) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _LONGEST_SLEEP)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _LONGEST_SLEEP)
                connection.setblocking(True)
