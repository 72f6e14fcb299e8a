"""Keeps the front process's own entry in the ledger, which is also its view of the whole budget."""

import gc
import os
import shutil
import tempfile
import threading
import uuid
from pathlib import Path
from typing import Self

from mlxserve import system
from mlxserve.core.memory.front import LedgerRoom
from mlxserve.core.memory.ledger import Entry, Ledger, LedgerState
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.settings import MemorySettings

_REVIEW_SECONDS = 1


class FrontShare:
    """Keeps the entry up to date from a thread of its own, so that no request waits for that."""

    def __init__(self, home: Path, url: str, memory: MemorySettings) -> None:
        machine_bytes = system.total_memory_bytes()
        entry = Entry(
            pid=os.getpid(),
            server_pid=os.getpid(),
            name=url,
            limit_bytes=memory.limit_bytes or 0,
            # An engine knows the device, and gives a lower figure.
            server_limit_bytes=int(machine_bytes * (memory.utilization or 0)),
        )
        self.private_ledger = _private_folder()
        self._tenant = Tenant(Ledger(home, system.is_stopped, self.private_ledger), entry)
        self.room = LedgerRoom(self._tenant, system.held_bytes, system.release_freed_memory, machine_bytes)
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="ledger", daemon=True)

    def __enter__(self) -> Self:
        system.free_large_blocks_at_once()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.set()
        self._thread.join(2 * _REVIEW_SECONDS)
        if self.private_ledger:
            shutil.rmtree(self.private_ledger, ignore_errors=True)

    def snapshot(self) -> LedgerState:
        return self._tenant.snapshot

    def _keep(self) -> None:
        while not self._leaving.is_set():
            if self.room.review():
                gc.collect()
            self._leaving.wait(_REVIEW_SECONDS)
        self._tenant.leave()


def _private_folder() -> Path | None:
    """Return a name that no other user can guess. The folder is made only if the ledger cannot be written."""
    try:
        return Path(tempfile.gettempdir()) / f"mlxserve-ledger-{uuid.uuid4().hex}"
    except FileNotFoundError:
        return None
