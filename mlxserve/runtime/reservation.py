"""Books an engine's memory in the ledger while it starts."""

import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path

from mlxserve import system
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.memory.elastic import REST_TOKENS
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.shares import share_of, uncommitted_bytes
from mlxserve.core.memory.tenant import SHARE_GRANTED, WAITING_FOR_MEMORY, Tenant
from mlxserve.core.settings import EngineSettings
from mlxserve.core.units import MIB, format_size
from mlxserve.core.wire import Progress
from mlxserve.runtime.runner_factory import Report
from mlxserve.sizing.footprint import Footprint

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# Reading Qwen3's tokenizer.json takes about 140 MiB at its peak, which is 13 times its size.
_TOKENIZER_FACTOR, _GGUF_TOKENIZER_BYTES = 13, 140 * MIB


class MemoryReservation:
    """Enters an engine in the ledger, and waits until it may load."""

    def __init__(
        self, settings: EngineSettings, device_bytes: int, report: Report, server_pid: int | None = None
    ) -> None:
        self._sharing = sharing = settings.sharing
        limit_bytes = min(device_bytes, settings.memory.limit_bytes or device_bytes)
        self._report = report
        self._has_share = False
        entry = Entry(
            pid=os.getpid(),
            server_pid=os.getppid() if server_pid is None else server_pid,
            name=sharing.name,
            is_engine=True,
            model_path=os.path.realpath(settings.model_path),
            limit_bytes=limit_bytes,
            since=sharing.needed_since or time.time(),
            unloadable=sharing.unloadable,
            limit_is_devices=limit_bytes == device_bytes,
            server_limit_bytes=int(device_bytes * (settings.memory.utilization or 0)),
        )
        ledger = Ledger(sharing.home, system.is_stopped, sharing.private_ledger) if sharing.home else None
        self.tenant = Tenant(ledger, entry)

    def wait_to_read_tokenizer(self, model_paths: Iterable[Path]) -> None:
        """Book the process before it reads these models' tokenizers, if the headroom cannot cover that."""
        size_bytes = system.resident_bytes() + max(map(_tokenizer_peak_bytes, model_paths))
        budgets = self.tenant.snapshot.budgets_of(self.tenant.entry)
        limit_bytes = min(each.limit_bytes or self.tenant.entry.limit_bytes for each in budgets)
        # If even this can never fit, the refusal comes next, with the model's own sizes.
        if size_bytes > headroom_bytes(limit_bytes) and self.tenant.share.ceiling_bytes >= size_bytes:
            try:
                self.tenant.wait_for_fixed(size_bytes, 0, self._sharing.queue_seconds, self._pause)
            except UserError:
                if self.tenant.share.ceiling_bytes >= 0:
                    raise

    def wait_for_room(self, footprint: Footprint) -> None:
        fixed_bytes = footprint.engine_process_bytes + footprint.weights_bytes + footprint.scratch_bytes
        # A load that left room for next to no context would spoil its neighbours too.
        useful_tokens = min(footprint.limits.max_model_len // 2, REST_TOKENS)
        floor_bytes = footprint.pool_bytes(useful_tokens)
        self.tenant.update(least_pool_bytes=floor_bytes)
        self.tenant.wait_for_fixed(fixed_bytes, floor_bytes, self._sharing.queue_seconds, self._pause)
        if not self._has_share:
            self._has_share = True
            self._report(Progress(SHARE_GRANTED))

    def _pause(self) -> None:
        entry, snapshot = self.tenant.entry, self.tenant.snapshot
        older = (other for other in snapshot.entries if 0 < other.since < entry.since)
        is_in_the_way = any(not share_of(other, snapshot).has_turn for other in older) or any(
            uncommitted_bytes(budget) < 0 for budget in snapshot.budgets_of(entry)
        )
        # A process that only waits must not keep out an older need, or each would wait for the other.
        if is_in_the_way and not self._has_share:
            self.tenant.update(fixed_bytes=0)
        self._report(Progress(WAITING_FOR_MEMORY))
        time.sleep(_POLL_SECONDS)

    def report_load(self, progress: Progress) -> None:
        """Pass on a load's progress, and restore the entry in case it was damaged during a long load."""
        self.tenant.update()
        self._report(progress)

    def mention_neighbours(self, footprint: Footprint, capacity_pages: int) -> None:
        shape = footprint.shape
        if (room_pages := self.tenant.share.room_bytes // shape.charged_page_bytes) < 0.9 * capacity_pages:
            tokens = f"{max(room_pages, 0) * shape.page_tokens:,}"
            logger.info("While the other models stay loaded, the KV cache has room for %s tokens.", tokens)


def _tokenizer_peak_bytes(model_path: Path) -> int:
    try:
        if model_path.is_dir():
            return _TOKENIZER_FACTOR * (model_path / "tokenizer.json").stat().st_size
        return min(_TOKENIZER_FACTOR * model_path.stat().st_size, _GGUF_TOKENIZER_BYTES)
    except OSError:  # opening the model gives the reason
        return 0


def warn_if_crowded(weights_bytes: int) -> None:
    """Warn if other programs leave too little. The system can usually compress or swap their memory."""
    available_bytes = system.reclaimable_memory_bytes()
    if available_bytes is not None and available_bytes < weights_bytes:
        logger.warning(
            "Other programs leave %s free, and the weights take %s. Close some if loading is slow.",
            format_size(available_bytes),
            format_size(weights_bytes),
        )
