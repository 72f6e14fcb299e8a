"""Runs a rank other than the first: `python -m mlxserve.runtime.ranks.worker`, fed an invitation."""

import gc
import logging
import os
import socket
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

import mlx.core as mx

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import allowed_bytes
from mlxserve.core.ranks import DISMISSED, GROUP_LOST, REFUSED, SECRET_VARIABLE, Invitation
from mlxserve.core.settings import EngineSettings
from mlxserve.core.units import format_size
from mlxserve.core.wire import Log, Progress
from mlxserve.ops.collective import Collective
from mlxserve.runtime.device import detect_device, unwire_at_exit
from mlxserve.runtime.paged.loading import backend_for
from mlxserve.runtime.ranks import messages
from mlxserve.runtime.ranks.addresses import local_network_advice
from mlxserve.runtime.ranks.cores import take_cores
from mlxserve.runtime.ranks.follower import Follower, Layers
from mlxserve.runtime.ranks.identity import VERSION, arithmetic, weights_digest
from mlxserve.runtime.ranks.link import Link, Peer, StrangerError, end_process
from mlxserve.runtime.ranks.rendezvous import form, free_addresses
from mlxserve.runtime.ranks.tenants import WorkerTenant, measured_footprint
from mlxserve.runtime.reservation import MemoryReservation, warn_if_crowded
from mlxserve.runtime.startup import after_resize_for
from mlxserve.sizing.footprint import with_block_types
from mlxserve.sizing.rank_budget import rank_footprint
from mlxserve.sizing.splitting import rank_config

_CONNECT_SECONDS, _RETRY_SECONDS = 3, 0.25
# Longer than rank 0's, so that it is rank 0 who tells which of them was lost.
_HEARTBEAT_TIMEOUT_SECONDS = 12
_RING_ERROR_SECONDS = 2

T = TypeVar("T")


class Worker(logging.Handler):
    """Joins rank 0, loads its share and obeys its orders. As the log handler, it logs to rank 0."""

    def __init__(self, invitation: Invitation) -> None:
        super().__init__()
        self._invitation = invitation
        self._collective: Collective | None = None
        link = _connect(invitation)
        link.send(messages.Hello(invitation.rank, VERSION))
        self.leader = Peer(
            link, lambda: self._collective.calls if self._collective else 0, _lose_leader, _leave
        )

    def emit(self, record: logging.LogRecord) -> None:
        self.leader.send(Log(record.levelno, self.format(record)))

    def start(self) -> tuple[Follower, WorkerTenant]:
        rank, orders = self._invitation.rank, self._next(messages.Orders)
        ranks = orders.settings.ranks
        assert ranks is not None
        os.environ.update(ranks.environment)
        device = detect_device()
        unwire_at_exit(device)
        settings = take_cores(_own_settings(orders, self._invitation), rank, device.info)
        checkpoint = open_checkpoint(settings.model_path, settings.hf_overrides)
        limit_bytes = allowed_bytes(device.info.limit_bytes, settings.memory)
        addresses = free_addresses(ranks, rank)
        self.leader.send(
            messages.WorkerInfo(os.getpid(), device.info, limit_bytes, weights_digest(checkpoint), addresses)
        )
        try:
            self._collective = form(ranks, rank, self._next(messages.Connect), device.info.is_gpu)
        except UserError as error:  # a cable may be back in a moment
            self.leader.dismiss(str(error))
            end_process(str(error), GROUP_LOST)

        footprint = rank_footprint((checkpoint.config, checkpoint.tensors), settings, device.info, rank)
        reservation = MemoryReservation(
            settings, device.info.limit_bytes, self.leader.send, self._invitation.server_pid
        )
        reservation.wait_for_room(footprint)
        share = _share(checkpoint, settings, rank)
        reservation.report_load(Progress("Preparing the kernels"))
        ops = backend_for(share, settings, device.info).ops
        if device.info.is_gpu:  # a type whose kernel has failed its check takes more, converted
            headers = share.config, share.tensors
            footprint = with_block_types(footprint, headers, settings, device.info, ops.block_types)
            reservation.wait_for_room(footprint)
        warn_if_crowded(footprint.weights_bytes)
        mx.set_cache_limit(0)
        held = Layers(share, settings, ops, reservation.report_load)
        loaded = messages.WorkerLoaded(
            arithmetic(held.ops.backend, held.ops.kv_dtype), held.weights_bytes, held.process_bytes
        )
        self.leader.send(loaded)
        footprint = measured_footprint(footprint, loaded, self._next(messages.Begin).scratch_bytes)
        reservation.wait_for_room(footprint)
        after_resize = after_resize_for(
            footprint, device if settings.wire and not device.cannot_wire else None
        )
        follower = Follower(held, self._collective, ranks.size, rank, after_resize)
        print(
            f"Serving {settings.sharing.name} with {format_size(held.weights_bytes)} of weights.", flush=True
        )
        return follower, WorkerTenant(
            reservation.tenant, footprint.shape.charged_page_bytes, len(ranks.beside(rank))
        )

    def serve(self, follower: Follower, tenant: WorkerTenant) -> NoReturn:
        gc.collect()
        gc.freeze()
        self.leader.send(messages.Done())
        while True:
            match message := self.leader.inbox.get():
                case messages.RunStep():
                    self.leader.timeout_seconds = _HEARTBEAT_TIMEOUT_SECONDS
                    follower.run(message)
                case messages.Needs():
                    self.leader.send(tenant.publish(message))
                case messages.Grow():
                    self.leader.send(tenant.grow(message))
                case messages.Reserve():
                    follower.reserve(message.pages)
                    self.leader.send(messages.Done())
                case messages.Shrink():
                    follower.shrink(message)
                    self.leader.send(messages.Done())
                case messages.Transfer():
                    follower.transfer(message)
                case _:
                    raise UserError(f"It did not expect {type(message).__name__} from rank 0.")

    def _next(self, kind: type[T]) -> T:
        if not isinstance(message := self.leader.inbox.get(), kind):
            raise UserError(f"It expected {kind.__name__} from rank 0, not {type(message).__name__}.")
        return message


def _connect(invitation: Invitation) -> Link:
    deadline = time.monotonic() + invitation.timeout_seconds
    where = f"{invitation.host}:{invitation.port}"
    while True:
        try:
            connection = socket.create_connection((invitation.host, invitation.port), _CONNECT_SECONDS)
            return Link(connection, invitation.secret, is_leader=False)
        except StrangerError as error:
            raise UserError(
                f"Cannot join {where}: {error}. Check the address and {SECRET_VARIABLE}."
            ) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank 0 did not answer at {where} in {invitation.timeout_seconds:g} s "
                    f"({error.strerror or error}). Check its --rank-address, and the firewall."
                    + local_network_advice(str(error))
                ) from None
        time.sleep(_RETRY_SECONDS)


def _own_settings(orders: messages.Orders, invitation: Invitation) -> EngineSettings:
    """Returns rank 0's settings, with this machine's files and ledger."""
    settings, rank = orders.settings, invitation.rank
    sharing = replace(
        settings.sharing,
        name=f"{settings.sharing.name} (rank {rank})",
        home=Path(invitation.home) if invitation.home else settings.sharing.home,
    )
    memory = replace(
        settings.memory,
        limit_bytes=invitation.memory_limit_bytes or settings.memory.limit_bytes,
        utilization=invitation.memory_utilization or settings.memory.utilization,
    )
    return replace(
        settings,
        model_path=Path(invitation.model_path)
        if invitation.model_path
        else _find(settings.model_path, orders.home_folder),
        memory=memory,
        threads=invitation.threads or settings.threads,
        sharing=sharing,
    )


def _find(path: Path, their_home: str) -> Path:
    places = [
        path,
        *([Path.home() / path.relative_to(their_home)] if path.is_relative_to(their_home) else []),
    ]
    if found := next((place for place in places if os.path.exists(place)), None):
        return found
    raise UserError(
        f"The model is not at {places[-1]} on that machine. Copy it there or run `mlxserve pull` there, or "
        "join with `mlxserve worker --model`."
    )


def _share(checkpoint: Checkpoint, settings: EngineSettings, rank: int) -> Checkpoint:
    return replace(checkpoint, config=rank_config(checkpoint.config, checkpoint.tensors, settings, rank))


def _lose_leader(cause: str) -> None:
    end_process(f"Rank 0 was lost: {cause}.", GROUP_LOST)


def _leave(dismissal: messages.Dismissal) -> None:
    end_process(dismissal.reason or "The server has stopped.", REFUSED if dismissal.reason else DISMISSED)


def _end_with_input() -> None:
    while os.read(0, 1):
        pass
    end_process("The process that started this rank has ended.", GROUP_LOST)


def main() -> None:
    try:
        invitation = Invitation.from_line(sys.stdin.buffer.readline())
        threading.Thread(target=_end_with_input, name="input", daemon=True).start()
        worker = Worker(invitation)
    except UserError as error:
        end_process(str(error), REFUSED)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[worker])
    try:
        worker.serve(*worker.start())
    except UserError as error:
        worker.leader.dismiss(str(error))
        end_process(str(error), REFUSED)
    except Exception as error:
        # If the fault is another rank's, rank 0 must hear of that one first, and then ends this one.
        time.sleep(_RING_ERROR_SECONDS)
        traceback.print_exc()
        worker.leader.dismiss(words := f"{type(error).__name__}: {error}")
        end_process(words, GROUP_LOST)


if __name__ == "__main__":
    main()
