"""Starts several ranks from rank 0: brings them together, checks them, and sizes the pool for all."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.checkpoint.opening import open_model
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import allowed_bytes
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.ranks import CONNECTING, RankSettings
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo, RankInfo
from mlxserve.core.step import Runner
from mlxserve.core.wire import Progress
from mlxserve.runtime.paged.factory import PagedFactory
from mlxserve.runtime.paged.runner import PagedRunner
from mlxserve.runtime.ranks.cores import take_cores
from mlxserve.runtime.ranks.identity import arithmetic, weights_digest
from mlxserve.runtime.ranks.messages import Begin, Connect, Done, Orders, WorkerInfo, WorkerLoaded
from mlxserve.runtime.ranks.rendezvous import apply_environment, form, free_addresses
from mlxserve.runtime.ranks.runner import LeadingRunner
from mlxserve.runtime.ranks.tenants import GroupTenant, measured_footprint
from mlxserve.runtime.ranks.worker_group import WorkerGroup
from mlxserve.runtime.runner_factory import LoadedModel, Report
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.sizing.footprint import Footprint
from mlxserve.sizing.rank_budget import RankMemory, rank_footprint, tightest_pages
from mlxserve.sizing.splitting import cannot_split_compat, rank_config


class RankGroup:
    """Acts as the `RunnerFactory` of a model on several ranks. Leaving its `with` block dismisses them."""

    def __init__(
        self, ranks: RankSettings, settings: EngineSettings, device: DeviceInfo, report: Report
    ) -> None:
        if ranks.by_hand and settings.sharing.unloadable:
            raise UserError(
                "A model that loads on demand cannot wait for workers. Pin it, or let ssh start them."
            )
        apply_environment(ranks)
        self._ranks, self._settings, self._device = ranks, settings, device
        checkpoint = open_model(settings.model_path, settings.hf_overrides)
        if not isinstance(checkpoint, Checkpoint):
            raise cannot_split_compat(checkpoint.config)
        rank_config(checkpoint.config, checkpoint.tensors, settings, 0)  # refuses before any rank starts
        addresses = free_addresses(ranks, 0)
        self._workers = WorkerGroup(ranks, report)
        self._workers.gather(settings.sharing.queue_seconds)
        for_all = replace(
            settings, model_path=settings.model_path.absolute(), draft_model_path=None, pinned_siblings=()
        )
        self._workers.tell(Orders(for_all, str(Path.home())))
        report(Progress("Comparing the ranks"))
        self._infos = self._checked_infos(checkpoint)

        self._own = PagedFactory(checkpoint, take_cores(settings, 0, device), device)
        self.footprint, self.files = self._own.footprint, self._own.files
        self._others = [
            RankMemory(
                rank_footprint((checkpoint.config, checkpoint.tensors), settings, info.device, rank),
                info.device,
                info.limit_bytes,
            )
            for rank, info in self._infos.items()
        ]
        self.capacity_pages(self.footprint, (), kv_bytes=None)  # refuses before any rank loads
        order = Connect((addresses, *(info.addresses for info in self._infos.values())), secrets.randbits(62))
        report(Progress(CONNECTING))
        self._workers.tell(order)
        self._collective = self._workers.collective = form(ranks, 0, order, device.is_gpu)
        report(Progress("Opening the model"))
        self.members: tuple[RankInfo, ...] = ()
        """These are known once the model is loaded."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After a fault they are wanted again, and must find the link closed instead.
        if kind is None or issubclass(kind, ConnectionError):
            self._workers.dismiss()

    def prepare(self, report: Report, has_room: Callable[[Footprint], bool]) -> None:
        self._own.prepare(report, has_room)
        self.footprint = self._own.footprint

    def load(self, report: Report) -> LoadedModel:
        def report_and_check(progress: Progress) -> None:
            self._workers.check()
            report(progress)

        served = self._own.load(report_and_check)
        loaded = self._workers.answers(WorkerLoaded)
        scratch_bytes = served.footprint.scratch_bytes
        self.members = (RankInfo(0, self._ranks.hosts[0].name, os.getpid(), served.weights_bytes),)
        for rank, each in loaded.items():
            if each.arithmetic != (ours := arithmetic(*served.layout[:2])):
                self._refuse(
                    rank,
                    f"computes in {each.arithmetic}, and rank 0 in {ours}. Run `mlxserve doctor` on both.",
                )
            memory = self._others[rank - 1]
            measured = measured_footprint(memory.footprint, each, scratch_bytes)
            self._others[rank - 1] = replace(memory, footprint=measured)
            self.members += (
                RankInfo(rank, self._ranks.hosts[rank].name, self._infos[rank].pid, each.weights_bytes),
            )
        self._workers.tell(Begin(scratch_bytes))
        self._workers.answers(Done)

        def new_runner(after_resize: Callable[[], None]) -> tuple[Runner, Grammars | None]:
            runner, grammars = served.new_runner(after_resize)
            assert isinstance(runner, PagedRunner)
            self._workers.begin_serving(self._device.is_gpu)
            return LeadingRunner(runner, self._workers, self._collective), grammars

        experts = ", each with whole experts" if self._ranks.expert_parallel else ""
        return replace(
            served,
            new_runner=new_runner,
            notes=(*served.notes, f"{self._ranks.size} ranks on MLX's {self._ranks.backend}{experts}"),
            layout=(*served.layout, self._ranks.size, self._ranks.expert_parallel),
        )

    def capacity_pages(self, own: Footprint, siblings: Sequence[Footprint], kv_bytes: int | None) -> int:
        limit_bytes = allowed_bytes(self._device.limit_bytes, self._settings.memory)
        first = RankMemory(own, self._device, limit_bytes, siblings)
        return tightest_pages(self._ranks, [first, *self._others], kv_bytes)

    def stored_page_bytes(self) -> int:
        """Returns a page's size on disk, where the parts of all ranks lie together."""
        return self._ranks.size * self._others[0].footprint.shape.page_bytes

    def tenant(self, own: Tenant, page_bytes: int) -> GroupTenant:
        return GroupTenant(own, self._workers, page_bytes)

    def _checked_infos(self, checkpoint: Checkpoint) -> dict[int, WorkerInfo]:
        digest = weights_digest(checkpoint)
        infos = self._workers.answers(WorkerInfo)
        for rank, info in infos.items():
            if info.weights_digest != digest:
                self._refuse(
                    rank,
                    f"has other weights or another config than {checkpoint.path}. Copy that model to it.",
                )
            if info.device.is_gpu != self._device.is_gpu:
                self._refuse(rank, "and rank 0 differ: only one has a GPU. Use Macs alone, or none.")
        return infos

    def _refuse(self, rank: int, difference: str) -> NoReturn:
        reason = f"The ranks must be alike, but {self._ranks.label(rank)} {difference}"
        self._workers.dismiss_one(rank, reason)
        raise UserError(reason)
