"""The front process's own entry in the ledger, which is also its view of the whole budget."""

import os
import threading
from pathlib import Path
from typing import Self

from mlxserve import system
from mlxserve.core.ledger import Entry, Ledger, Snapshot
from mlxserve.core.tenant import Tenant
from mlxserve.core.units import MIB, ceil_div

_UPDATE_EVERY_SECONDS = 1
# Coarse, so that the entry is not rewritten for every small allocation.
_STEP_BYTES = 4 * MIB


class FrontShare:
    """Kept up to date by a thread of its own, so that no request waits for the ledger."""

    def __init__(self, home: Path, url: str, limit_bytes: int | None) -> None:
        entry = Entry(pid=os.getpid(), server_pid=os.getpid(), name=url, limit_bytes=limit_bytes or 0)
        self._tenant = Tenant(Ledger(home, system.is_stopped), entry)
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="ledger", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.set()
        self._thread.join(2 * _UPDATE_EVERY_SECONDS)

    def snapshot(self) -> Snapshot:
        return self._tenant.snapshot

    def _keep(self) -> None:
        while not self._leaving.is_set():
            if system.resident_bytes() > self._tenant.entry.fixed_bytes:
                system.release_freed_memory()
            is_held = self._tenant.hold_fixed(ceil_div(system.resident_bytes(), _STEP_BYTES) * _STEP_BYTES)
            if is_held and self._tenant.entry.since:
                self._tenant.update(since=0)
            self._leaving.wait(_UPDATE_EVERY_SECONDS)
        self._tenant.leave()
