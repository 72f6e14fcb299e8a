"""Removes old prompts from the state folder, whichever model or release wrote them."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from mlxserve.core.kv_cache.disk.files import cache_folder, tag_as_cache
from mlxserve.core.kv_cache.disk.space import expire
from mlxserve.launcher.history_file import expire_history
from mlxserve.system import exclude_from_time_machine

_SWEEP_SECONDS = 3600


def sweep(home: Path) -> None:
    """Also marks a cache that an earlier release made, so that backups skip it. Creates no folder."""
    expire_history(home)
    if (folder := cache_folder(home)).is_dir():
        expire(folder)
        with contextlib.suppress(OSError):
            exclude_from_time_machine(tag_as_cache(folder))


@contextlib.contextmanager
def sweeping(home: Path) -> Iterator[None]:
    """Sweeps now and every hour. The engines cannot, as they may be unloaded or have the disk cache off."""
    has_ended = threading.Event()

    def work() -> None:
        while not has_ended.is_set():
            with contextlib.suppress(OSError):
                sweep(home)
            has_ended.wait(_SWEEP_SECONDS)

    threading.Thread(target=work, name="retention", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
